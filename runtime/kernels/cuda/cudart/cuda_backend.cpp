// All that the kernels need of CUDA itself: to load a compiled kernel, and to queue it.

#include <c10/cuda/CUDAFunctions.h>
#include <cuda.h>

#include <deque>

#include "runtime/kernels/cuda/cudart/context.h"
#include "runtime/kernels/cuda/gpu_backend.h"
#include "runtime/kernels/cuda/nvrtc/compiler.h"
#include "runtime/kernels/cuda_library.h"
#include "runtime/support/out_of_memory.h"

namespace koila {
namespace {

template <class Function>
Function* driver_function(const char* name) {
  void* found = nullptr;
  cudaDriverEntryPointQueryResult status{};
#if CUDART_VERSION >= 12050
  cuda::check(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, &status));
#else
  cuda::check(cudaGetDriverEntryPoint(name, &found, cudaEnableDefault, &status));
#endif
  if (status != cudaDriverEntryPointSuccess) fail("this NVIDIA driver has no ", name);
  return reinterpret_cast<Function*>(found);
}

#define KOILA_FIND(function) driver_function<decltype(function)>(#function)

/// Looked up and not linked, so that the library loads on a machine with no driver.
struct Driver {
  decltype(&cuGetErrorString) error_text = KOILA_FIND(cuGetErrorString);
  decltype(&cuModuleLoadData) load_module = KOILA_FIND(cuModuleLoadData);
  decltype(&cuModuleGetFunction) find_function = KOILA_FIND(cuModuleGetFunction);
  decltype(&cuLaunchKernel) launch = KOILA_FIND(cuLaunchKernel);
};

const Driver& driver() {
  static const Driver kDriver;
  // The driver wants a current context, which a thread lacks until the runtime has given it one.
  thread_local const cudaError_t kBound = cudaSetDevice(c10::cuda::current_device());
  cuda::check(kBound);
  return kDriver;
}

void check(CUresult status) {
  if (status == CUDA_SUCCESS) return;
  if (status == CUDA_ERROR_OUT_OF_MEMORY) throw OutOfMemory();
  const char* text = nullptr;
  driver().error_text(status, &text);
  fail("CUDA failed: ", text == nullptr ? "an unknown error" : text);
}

class CudaBackend final : public gpu::GpuBackend {
 public:
  using GpuBackend::GpuBackend;

 private:
  /// The module stays for as long as the process does.
  [[nodiscard]] gpu::LoadedKernel load(const gpu::KernelSource& source) const override {
    const std::string code =
        gpu::compile_cached(gpu::program_of({&source, 1}), compute_capability(device().index()),
                            gpu::kernel_cache_folder());
    CUmodule module = nullptr;
    CUfunction function = nullptr;
    check(driver().load_module(&module, code.data()));
    check(driver().find_function(&function, module, gpu::entry_name(source, 0).c_str()));
    return [function](const gpu::Launch& launch) {
      void* arguments = const_cast<void*>(launch.arguments);
      check(driver().launch(function, launch.blocks, launch.shares, 1, launch.threads, 1, 1,
                            /*sharedMemBytes=*/0, cuda::current_stream(), &arguments, nullptr));
    };
  }

  [[nodiscard]] Fault* fault_record() const override { return cuda::fault_record(); }
};

}  // namespace

const Backend& cuda_backend() {
  static const auto* const kBackends = [] {
    auto* backends = new std::deque<CudaBackend>();  // other threads may outlive main
    for (c10::DeviceIndex index = 0; index < c10::cuda::device_count(); ++index) {
      backends->emplace_back(c10::Device(c10::kCUDA, index));
    }
    return backends;
  }();
  return kBackends->at(c10::cuda::current_device());
}
KOILA_CUDA_EXPORT(cuda_backend);

}  // namespace koila
