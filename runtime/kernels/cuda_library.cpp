#include "runtime/kernels/cuda_library.h"

#include <dlfcn.h>

#include "runtime/support/fail.h"

namespace koila {
namespace {

struct CudaLibrary {
  void* handle = dlopen("libkoila_cuda.so", RTLD_NOW);
  std::string problem = handle == nullptr ? dlerror() : "";  // NOLINT(concurrency-mt-unsafe)
};

const CudaLibrary& cuda_library() {
  static const CudaLibrary kLibrary;
  return kLibrary;
}

// It brings in libtorch_cuda, and ATen asks only once whether that is there.
const CudaLibrary& opened_at_start = cuda_library();

}  // namespace

const std::string& cuda_library_problem() { return opened_at_start.problem; }

void* cuda_library_symbol(const char* name) {
  if (cuda_library().handle == nullptr) {
    fail("Koila or its torch was built without CUDA (", cuda_library().problem,
         "). Use a torch for CUDA, or compile the model with --device cpu");
  }
  void* found = dlsym(cuda_library().handle, name);
  if (found == nullptr) fail("libkoila_cuda.so is from another build of Koila: it lacks ", name);
  return found;
}

}  // namespace koila
