#pragma once

// Charges what a thread takes from LibTorch's caching allocator. The blocks are that allocator's
// own, so record_stream, peer access and torch.cuda.memory_stats treat them like any others.

#include <c10/core/Allocator.h>

#include <cstdint>
#include <memory>

#include "runtime/memory/ledger.h"

namespace koila::cuda {

/// What ATen keeps for cuBLAS and cuBLASLt on the largest GPUs. It lies in the budget's reserve.
constexpr std::int64_t kCublasBytes = std::int64_t{33} << 20U;

/// While one lives, each block that this thread takes on the device is charged until it is freed.
///
/// Those from charging_allocator() are charged first, so one that does not fit is never taken.
/// ATen's own show only in the allocator's trace, which cannot refuse them. If one does not fit,
/// the next block from charging_allocator() is refused, and so is check().
class Charging {
 public:
  Charging(std::shared_ptr<Account> account, c10::DeviceIndex device);
  Charging(const Charging&) = delete;
  Charging& operator=(const Charging&) = delete;
  ~Charging();

  /// Throws c10::OutOfMemoryError if ATen has overdrawn this thread's account.
  static void check();

 private:
  friend class ChargingAllocator;

  std::shared_ptr<Account> account_;
  c10::DeviceIndex device_;
  std::int64_t refused_bytes_ = 0;
};

/// Call it once CUDA is initialised. Throws Error if LibTorch's allocator has no trace.
c10::Allocator& charging_allocator();

/// Ends the charge for the block that starts at `data`, if there is one.
void stop_charging(const void* data);

}  // namespace koila::cuda
