#include "runtime/cost/pipeline_loop.h"

#include <algorithm>
#include <numeric>

namespace koila {

std::vector<std::int64_t> micro_batches(const Schedule& schedule, const Bindings& sizes) {
  std::int64_t longest = 1;
  for (const Step& step : schedule.body) {
    const auto* sweep = std::get_if<Sweep>(&step);
    if (sweep != nullptr && sweep->kind == Sweep::Kind::pipelined)
      longest = std::max(longest, sweep->extent.evaluate(sizes));
  }
  std::vector<std::int64_t> all;
  for (std::int64_t power = 1; power < longest; power *= 2) {
    all.push_back(power);
    if (power > 1 && power + (power / 2) < longest) all.push_back(power + (power / 2));
  }
  all.push_back(longest);
  return all;
}

void PipelineLoopCost::add(const Step& step, std::int64_t peak) {
  peaks_.back() = std::max(peaks_.back(), peak);
  if (!is_transfer(step)) return;
  waiting_.push_back(peak - outside_);
  peaks_.push_back(0);
}

std::int64_t PipelineLoopCost::peak(std::int64_t chunks) const {
  std::int64_t most = 0;
  for (std::size_t leg = 0; leg < peaks_.size(); ++leg) {
    // The chunks ahead have run their leg of this tick, and those behind have not.
    std::vector<std::int64_t> others;
    for (std::size_t after = 0; after < waiting_.size(); ++after) {
      if (after > leg || after + 2 <= leg) others.push_back(waiting_[after]);
    }
    std::ranges::sort(others, std::greater<>());
    const auto end = others.begin() + std::min(std::ssize(others), chunks - 1);
    most = std::max(most, std::accumulate(others.begin(), end, peaks_[leg]));
  }
  return most;
}

double PipelineLoopCost::stretch(std::int64_t chunks) const {
  // Each of those ticks runs about half of the legs.
  return 1 + (static_cast<double>(waiting_.size()) / 2 / static_cast<double>(chunks));
}

}  // namespace koila
