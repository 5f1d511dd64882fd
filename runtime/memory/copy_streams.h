#pragma once

// Copies between a spilled buffer and the blocks in which calls see it.

#include <cstddef>
#include <cstdint>
#include <span>

#include "runtime/memory/host_storage.h"
#include "runtime/plan/spill.h"

namespace koila {

enum class Direction : std::uint8_t { fetch, write_back };

struct Transfer {
  Direction direction = Direction::fetch;
  HostBytes host;
  StridedBytes strided;
};

/// Does the part of a transfer that starts `first` bytes into its staged form, on this thread.
void copy_part(const Transfer& transfer, std::int64_t first, std::span<std::byte> staged);

/// kCopyStreams queues of copies, beside the queue of kernels. Each runs in order, and none waits
/// for another unless it is told to. Destroying this waits for every copy.
class CopyStreams {
 public:
  /// A stream's number, or this.
  static constexpr int kKernels = kCopyStreams;

  CopyStreams() = default;
  CopyStreams(const CopyStreams&) = delete;
  CopyStreams& operator=(const CopyStreams&) = delete;
  virtual ~CopyStreams() = default;

  /// False if a copy is over when copy() returns.
  [[nodiscard]] virtual bool overlap() const = 0;
  /// `staged` is on the device.
  virtual void copy(int stream_index, const Transfer& transfer, std::byte* staged) = 0;
  /// What `then` is given from now on waits for all that `first` has been given so far.
  virtual void order(int first, int then) = 0;
};

}  // namespace koila
