#pragma once

// A spilled buffer lies outside the budget, in a file or in host memory. Before a call, what its
// views name of such a buffer is staged: copied, with no gaps, into a block inside the budget.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/plan/lifetimes.h"
#include "runtime/plan/plan.h"

namespace koila {

/// In Plan::spill, in the place of a folder: pinned host memory, beside a GPU.
constexpr std::string_view kSpillToHost = "host";

/// Empty if the plan spills to host memory, or not at all.
std::string spill_folder(const Plan& plan);

/// An input or an output that is marked as spilled is so only in a call that streams it.
enum class Streaming : std::uint8_t { none, inputs, inputs_and_outputs };

bool is_spilled(const Buffer& buffer, Streaming streaming);

/// The bytes that a view names: runs of one length, at the places that some loops give.
struct StridedBytes {
  struct Loop {
    std::int64_t count = 0;
    std::int64_t stride = 0;
  };
  std::int64_t start = 0;
  std::int64_t end = 0;
  std::int64_t run = 0;
  std::vector<Loop> loops;  // from the innermost
  std::int64_t bytes = 0;   // of all runs
  /// The view's strides, in elements, once the runs lie end to end. Their order stays.
  std::vector<std::int64_t> staged_strides;

  /// Where the run of this number starts.
  [[nodiscard]] std::int64_t start_of(std::int64_t number) const;
};

StridedBytes strided_bytes_of(const View& view, DType dtype, const Bindings& sizes);

/// A call's views of spilled buffers. Equal ones come once, since they are staged once.
std::vector<const View*> spilled_views(const Program& program, const Schedule& schedule,
                                       const Call& call, Streaming streaming);

/// The spilled gradient that this call only fills with zeros. Such a call does not run: the zeros
/// are made where the gradient is next staged.
std::optional<BufferId> cleared_gradient(const Program& program, const Schedule& schedule,
                                         const Call& call);

/// The spilled weights, gradients and kept values that all chunks of an outermost sweep name alike.
std::vector<BufferId> shared_by_chunks(const Program& program, const Schedule& schedule,
                                       const Sweep& sweep, const Lifetimes& body);

/// How a sweep stages those.
enum class SweepStaging : std::uint8_t {
  by_call,
  whole,  // once, for all its chunks
  /// The same, while the next such sweep's weights come in. Its gradients leave during that one.
  overlapped,
};

/// A sweep on a GPU holds this many blocks for staging, so that one fills while a call uses
/// another. Elsewhere each call has a block for just as long as it runs.
constexpr int kCopyStreams = 2;

}  // namespace koila
