// What Koila and LibTorch use of CUDA's runtime, but for streams and events. There is one device.

#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>

#include "tests/gpu/stand_in/memory.h"
#include "tests/gpu/stand_in/streams.h"

using namespace koila::stand_in;

namespace {

Blocks& pinned_blocks() {
  static auto* const kBlocks = new Blocks();
  return *kBlocks;
}

cudaMemoryType type_of(const void* address) {
  const auto lock = lock_device();
  if (is_on_device(address)) return cudaMemoryTypeDevice;
  return lies_in(pinned_blocks(), address) ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered;
}

template <class Value>
cudaError_t answer(Value* place, Value value) {
  *place = value;
  return cudaSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) { return answer(count, 1); }
cudaError_t cudaGetDevice(int* device) { return answer(device, 0); }
cudaError_t cudaSetDevice(int device) { return device == 0 ? cudaSuccess : cudaErrorInvalidDevice; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  return answer(properties, {.name = "stand-in", .totalGlobalMem = kTotalBytes, .major = 9});
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  return answer(value, attribute == cudaDevAttrComputeCapabilityMajor ? 9 : 0);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return answer(greatest, -3);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/, cudaStreamCaptureStatus* status) {
  return answer(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = free_bytes();
  return answer(total, kTotalBytes);
}

cudaError_t cudaMalloc(void** block, std::size_t bytes) {
  *block = allocate_block(bytes);
  return *block == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFree(void* block) {
  if (block == nullptr) return cudaSuccess;
  const auto lock = lock_device();
  cudaDeviceSynchronize();
  free_block(block);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** block, std::size_t bytes, unsigned /*flags*/) {
  if (posix_memalign(block, 4096, bytes) != 0) return cudaErrorMemoryAllocation;
  const auto lock = lock_device();
  pinned_blocks()[static_cast<std::byte*>(*block)] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* block) {
  const auto lock = lock_device();
  cudaDeviceSynchronize();
  pinned_blocks().erase(static_cast<std::byte*>(block));
  std::free(block);
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  return answer(attributes, {.type = type_of(address)});
}

cudaError_t cudaMemcpy2DAsync(void* to, std::size_t to_pitch, const void* from,
                              std::size_t from_pitch, std::size_t width, std::size_t height,
                              cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  if (width > to_pitch || width > from_pitch) return cudaErrorInvalidPitchValue;
  const auto copy = [=] {
    for (std::size_t row = 0; row < height; ++row) {
      std::memmove(static_cast<std::byte*>(to) + (row * to_pitch),
                   static_cast<const std::byte*>(from) + (row * from_pitch), width);
    }
  };
  enqueue(stream, copy);
  // A copy with memory that is not pinned may wait, so here it does.
  const bool waits =
      type_of(to) == cudaMemoryTypeUnregistered || type_of(from) == cudaMemoryTypeUnregistered;
  return waits ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
