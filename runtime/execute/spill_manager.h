#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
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
    [[nodiscard]] Range range() const;
  };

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
  std::vector<Part> parts_;                    // of the current call
  std::vector<Range> written_back_;            // by the call before it
  std::unique_ptr<CopyStreams> copy_streams_;  // last, so that no memory goes before its copies end
};

}  // namespace koila
