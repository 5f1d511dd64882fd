// What ATen needs of the driver and of cuBLAS to make a handle and its workspace.

#include <cublas_v2.h>
#include <cuda.h>

#include <cstddef>

#include "tests/gpu/stand_in/memory.h"

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuDevicePrimaryCtxGetState(CUdevice /*device*/, unsigned* flags, int* active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  static std::byte only;
  *context = reinterpret_cast<CUcontext>(&only);
  return CUDA_SUCCESS;
}

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  constexpr std::ptrdiff_t kHandleBytes = 64 << 20;
  if (!koila::stand_in::take_memory(kHandleBytes)) return CUBLAS_STATUS_ALLOC_FAILED;
  *handle = reinterpret_cast<cublasHandle_t>(new std::byte());
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t /*handle*/, cublasMath_t /*mode*/) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t /*handle*/, cudaStream_t /*stream*/) {
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetWorkspace(cublasHandle_t /*handle*/, void* /*workspace*/,
                                  std::size_t /*bytes*/) {
  return CUBLAS_STATUS_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
