#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Device.h>

#include <memory>

#include "runtime/memory/copy_streams.h"
#include "runtime/memory/ledger.h"
#include "runtime/support/budget.h"

namespace koila {

/// All that differs between devices: where one budget's memory comes from. Any thread may use it,
/// and its blocks may outlive it.
class Pool {
 public:
  /// While one lives, this thread's allocations on the device come from the pool, kernels' scratch
  /// included. Each is charged to the account, by charged_bytes(), until it is freed or handed
  /// over. One that the account or the device refuses throws OutOfMemory or c10::OutOfMemoryError,
  /// at once or, for ATen's on a GPU, by the next synchronize(). A scope also sets whatever else
  /// kernels need, such as the current device. Scopes do not nest.
  class Scope {
   public:
    Scope() = default;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    virtual ~Scope() = default;
  };

  Pool() = default;
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  virtual ~Pool() = default;

  /// With an index, if the device has one.
  [[nodiscard]] virtual c10::Device device() const = 0;
  [[nodiscard]] virtual FreeMemory free_memory() const = 0;
  [[nodiscard]] virtual c10::Allocator& allocator() const = 0;

  [[nodiscard]] virtual std::unique_ptr<Scope> enter(std::shared_ptr<Account> account) = 0;
  /// Stops charging for the block that starts at `data`, which is now the caller's.
  virtual void hand_over(const void* data) = 0;

  /// Host memory outside the budget, which is pinned beside a GPU. Throws Error if there is none.
  [[nodiscard]] virtual c10::DataPtr allocate_host(std::int64_t bytes) = 0;
  /// For this thread, inside a scope.
  [[nodiscard]] virtual std::unique_ptr<CopyStreams> open_copy_streams() = 0;

  /// Gives unused memory back to the system.
  virtual void trim() = 0;
  /// Waits for this thread's kernels, and throws Error if one has failed. It is called before a
  /// step commits, and after each call when profiling.
  virtual void synchronize() = 0;
};

std::unique_ptr<Pool> make_host_pool();

/// In the CUDA library. An index of -1 means the current device.
std::unique_ptr<Pool> make_cuda_pool(int index);

}  // namespace koila
