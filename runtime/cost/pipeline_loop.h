#pragma once

// A sweep that runs through pipeline stages is a pipeline loop. Transfers divide its body into
// legs, and every stage has the same number of them. At tick t, leg p works on chunk t - p, from
// the last leg to the first, and then the tick's transfers happen together. So a stage alternates
// between the backward work of one chunk and the forward work of a later one.

#include <cstdint>
#include <vector>

#include "runtime/plan/plan.h"

namespace koila {

/// The chunks that are worth trying for a schedule's pipeline loops: 1, 2, 3, 4, 6, 8, 12 and so
/// on.
std::vector<std::int64_t> micro_batches(const Schedule& schedule, const Bindings& sizes);

/// What it costs to have several chunks under way, from the dry run of one.
class PipelineLoopCost {
 public:
  /// `outside` is what is held around the sweep.
  explicit PipelineLoopCost(std::int64_t outside = 0) : outside_(outside) {}

  /// Each step of the body in turn, with the most that is held during it.
  void add(const Step& step, std::int64_t peak);

  [[nodiscard]] std::int64_t peak(std::int64_t chunks) const;
  /// How much longer the sweep takes for the ticks in which the pipeline fills and drains.
  [[nodiscard]] double stretch(std::int64_t chunks) const;

 private:
  std::int64_t outside_;
  std::vector<std::int64_t> peaks_{0};  // by leg
  std::vector<std::int64_t> waiting_;   // what a chunk holds between one leg and the next
};

}  // namespace koila
