#include "runtime/kernels/cuda/cudart/context.h"

#include <c10/cuda/CUDAStream.h>

#include <memory>
#include <new>
#include <utility>

#include "runtime/support/fail.h"
#include "runtime/support/out_of_memory.h"

namespace koila::cuda {

void check(cudaError_t status) {
  if (status == cudaSuccess) {
    return;
  }
  cudaGetLastError();  // or the next launch, ours or LibTorch's, would report it again
  if (status == cudaErrorMemoryAllocation) {
    throw OutOfMemory();
  }
  fail("CUDA failed: ", cudaGetErrorString(status));
}

cudaStream_t current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

Fault* fault_record() {
  thread_local const std::unique_ptr<Fault, decltype(&cudaFreeHost)> kRecord(
      [] {
        void* memory = nullptr;
        check(cudaHostAlloc(&memory, sizeof(Fault), cudaHostAllocPortable | cudaHostAllocMapped));
        return new (memory) Fault;
      }(),
      &cudaFreeHost);
  return kRecord.get();
}

Fault await_kernels() {
  check(cudaStreamSynchronize(current_stream()));
  return std::exchange(*fault_record(), {});
}

}  // namespace koila::cuda
