#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "runtime/execute/frame.h"
#include "runtime/memory/copy_streams.h"
#include "runtime/memory/pool.h"

namespace koila {

/// Where what is spilled lies: in files under a folder, or if that is empty, in host memory.
struct Folders {
  std::string spill;
  std::string outputs;
};

/// Room outside the budget. Throws Error if the disk or the host has none.
c10::Storage spilled_storage(const std::string& folder, std::int64_t bytes, Pool& pool);

/// One of a call's views of a buffer that may be spilled.
struct Access {
  const View* view = nullptr;
  bool writes = false;
};

/// One of shared_by_chunks().
struct SharedBuffer {
  BufferId id{};
  bool is_written = false;
};

/// Gives a frame's buffers their memory, and brings what a call names of spilled ones into the
/// budget and back. Where copy streams overlap, a sweep's calls take them in turn, so one call's
/// copies run beside another's kernel. Destroying this waits for every copy.
class SpillManager {
 public:
  SpillManager(Frame& frame, Pool& pool, const Folders& folders, Streaming streaming)
      : frame_(&frame), pool_(&pool), folders_(&folders), streaming_(streaming) {}

  void allocate(BufferId id);
  void release(BufferId id);

  /// Before and after a call that stands inside `depth` sweeps.
  void fetch(std::span<const Access> accesses, int depth);
  void write_back(int depth);
  /// Frees the blocks of the calls at this depth.
  void leave(int depth);

  /// In the place of the call that would fill a new gradient with zeros.
  void clear(BufferId id);
  /// Before and after a sweep that stages these whole. `next` are those of the next such sweep.
  void bring_in(std::span<const SharedBuffer> buffers, std::span<const SharedBuffer> next,
                SweepStaging how);
  void send_out(std::span<const SharedBuffer> buffers, SweepStaging how);
  /// After the last step, or the last that names this gradient.
  void finish();
  void finish(BufferId id);

 private:
  struct Range {
    const std::byte* start = nullptr;
    const std::byte* end = nullptr;
    [[nodiscard]] bool meets(const Range& other) const {
      return start < other.end && other.start < end;
    }
  };
  struct Part {
    Access access;
    Transfer transfer;
    std::int64_t place = 0;  // in the block
    bool is_zero = false;
    [[nodiscard]] Range range() const;
  };

  /// A buffer that is staged whole.
  struct Visitor {
    at::Tensor host;
    at::Tensor staged;
  };

  Visitor start_visit(BufferId id);
  void copy_whole(const Visitor& visitor, Direction direction);
  /// The kernels wait for the gradients that are leaving, whose memory is then free.
  void await_departures();
  void write_zeros(BufferId id);
  /// Returns the bytes that the parts take in a block.
  std::int64_t find_parts(std::span<const Access> accesses);
  c10::Storage& block_for(std::int64_t bytes, int depth);

  Frame* frame_;
  Pool* pool_;
  const Folders* folders_;
  Streaming streaming_;
  std::vector<c10::Storage> idle_;     // of released buffers, which copies may still be using
  std::map<BufferId, Range> written_;  // around all that was written back, for buffers made here
  std::array<std::array<c10::Storage, kCopyStreams>, kMaxSweepDepth + 1> blocks_;
  int stream_index_ = 0;
  std::vector<Part> parts_;          // of the current call
  std::vector<Range> written_back_;  // by the call before it
  std::set<BufferId> cleared_;       // they stand for zeros, which are not in their memory yet
  std::map<BufferId, Visitor> visitors_;
  std::map<BufferId, Visitor> early_;  // for the next sweep
  std::map<BufferId, Visitor> departing_;
  // Last, so that no memory goes before its copies end. Whole buffers have streams of their own, so
  // that no chunk waits behind them.
  std::unique_ptr<CopyStreams> copy_streams_;
  std::unique_ptr<CopyStreams> whole_streams_;
};

}  // namespace koila
