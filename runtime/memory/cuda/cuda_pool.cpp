#include <ATen/Context.h>
#include <ATen/core/CachingHostAllocator.h>
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/zeros.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <algorithm>
#include <bit>
#include <exception>
#include <memory>
#include <optional>
#include <utility>

#include "runtime/kernels/cuda/cudart/context.h"
#include "runtime/kernels/cuda_library.h"
#include "runtime/memory/cuda/charging_allocator.h"
#include "runtime/memory/cuda/cuda_copy_streams.h"
#include "runtime/memory/gpu_allocator.h"
#include "runtime/memory/pool.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

/// Gives this thread and stream their handle and workspaces, which ATen keeps for good.
void prepare_cublas() {
  at::cuda::getCurrentCUDABlasHandle();
  at::cuda::getCUDABlasLtWorkspace();
}

double total_bytes(c10::DeviceIndex device) {
  return static_cast<double>(at::cuda::getDeviceProperties(device)->totalGlobalMem);
}

/// While one lives, the allocator holds no more than the budget, and whatever the program had taken
/// beside it, such as the results of earlier calls.
class Cap {
 public:
  Cap(const Ledger& ledger, c10::DeviceIndex device) : device_(device) {
    const std::int64_t allocated = caching::getDeviceStats(device).allocated_bytes[0].current;
    const std::int64_t beside =
        std::max<std::int64_t>(allocated - ledger.held() - cuda::kCublasBytes, 0);
    const double share = static_cast<double>(ledger.limit() + beside) / total_bytes(device);
    caching::setMemoryFraction(std::min(share, earlier_), device);
  }
  Cap(const Cap&) = delete;
  Cap& operator=(const Cap&) = delete;
  ~Cap() { caching::setMemoryFraction(earlier_, device_); }

 private:
  c10::DeviceIndex device_;
  double earlier_ = caching::getMemoryFraction(device_);
};

class CudaScope final : public Pool::Scope {
 public:
  CudaScope(std::shared_ptr<Account> account, c10::DeviceIndex device) : guard_(device) {
    prepare_cublas();
    if (owns_gpu_allocator()) cap_.emplace(account->ledger(), device);
    charging_.emplace(std::move(account), device);
  }

  ~CudaScope() override {
    if (std::uncaught_exceptions() == exceptions_) return;
    // A step that is abandoned must leave no fault and no error behind for the next one to find.
    if (cudaStreamSynchronize(stream_) == cudaSuccess) *faults_ = {};
    cudaGetLastError();
  }

 private:
  c10::cuda::CUDAGuard guard_;
  cudaStream_t stream_ = cuda::current_stream();
  Fault* faults_ = cuda::fault_record();
  int exceptions_ = std::uncaught_exceptions();
  std::optional<Cap> cap_;
  std::optional<cuda::Charging> charging_;
};

class CudaPool final : public Pool {
 public:
  explicit CudaPool(c10::DeviceIndex index) : index_(index) {}

  [[nodiscard]] c10::Device device() const override { return {c10::kCUDA, index_}; }
  [[nodiscard]] c10::Allocator& allocator() const override { return *allocator_; }

  [[nodiscard]] FreeMemory free_memory() const override {
    const c10::cuda::CUDAGuard guard(index_);
    start_libraries();
    caching::emptyCache();
    const auto free = static_cast<std::int64_t>(caching::get()->getMemoryInfo(index_).first);
    const std::int64_t allowed =
        static_cast<std::int64_t>(caching::getMemoryFraction(index_) * total_bytes(index_)) -
        caching::getDeviceStats(index_).reserved_bytes[0].current;
    if (allowed < free)
      return {std::max<std::int64_t>(allowed, 0), "the process's memory fraction"};
    return {free, concat("cudaMemGetInfo on ", device())};
  }

  std::unique_ptr<Scope> enter(std::shared_ptr<Account> account) override {
    return std::make_unique<CudaScope>(std::move(account), index_);
  }
  void hand_over(const void* data) override { cuda::stop_charging(data); }

  c10::DataPtr allocate_host(std::int64_t bytes) override {
    // ATen rounds up to a power of two, and keeps what is freed.
    const auto rounded = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::size_t>(bytes)));
    if (rounded > free_host_memory().bytes) {
      pinned_->empty_cache();
      require_host_memory(rounded);
    }
    try {
      return pinned_->allocate(bytes);
    } catch (const c10::Error& error) {  // smaller chunks would not help
      fail("cannot pin ", format_bytes(bytes), " of host memory: ", error.msg());
    }
  }
  std::unique_ptr<CopyStreams> open_copy_streams() override { return cuda::open_copy_streams(); }

  void trim() override {
    const c10::cuda::CUDAGuard guard(index_);
    caching::emptyCache();
    pinned_->empty_cache();
  }

  void synchronize() override {
    const c10::cuda::CUDAGuard guard(index_);
    raise_fault(cuda::await_kernels());
    cuda::Charging::check();
  }

 private:
  /// The handles and code of cuBLAS and cuDNN take memory that no allocator counts.
  void start_libraries() const {
    try {
      prepare_cublas();
      const at::Tensor image =
          at::zeros({1, 8, 8, 8}, at::TensorOptions(at::kFloat).device(device()));
      at::convolution(image, image, {}, {1, 1}, {0, 0}, {1, 1}, false, {0, 0}, 1);
      image[0][0].mm(image[0][1]);
    } catch (const c10::Error& error) {
      fail("cannot start cuBLAS and cuDNN on ", device(), ", which may be full: ", error.msg());
    }
  }

  c10::DeviceIndex index_;
  c10::Allocator* allocator_ = &cuda::charging_allocator();
  at::HostAllocator* pinned_ = at::getHostAllocator(c10::kCUDA);
};

}  // namespace

std::unique_ptr<Pool> make_cuda_pool(int index) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    fail("there is no GPU to use (", cudaGetErrorString(status),
         "): compile the model with --device cpu");
  }
  if (index >= count) fail("there is no cuda:", index, ": this machine has ", count, " GPUs");
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return std::make_unique<CudaPool>(index < 0 ? c10::cuda::current_device()
                                              : static_cast<c10::DeviceIndex>(index));
}
KOILA_CUDA_EXPORT(make_cuda_pool);

}  // namespace koila
