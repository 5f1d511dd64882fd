#include "runtime/cost/overlap.h"

#include <algorithm>
#include <utility>

namespace koila {

void Overlaps::add_visit(const Visit& visit) {
  visits_.push_back({visit, peaks_.size(), std::exchange(follows_, true)});
}

void Overlaps::grant(std::optional<std::int64_t> budget, Choice& choice) {
  for (std::size_t i = 1; i < visits_.size(); ++i) {
    const Placed& first = visits_[i - 1];
    const Placed& second = visits_[i];
    const auto with_copies = [&](std::size_t step) {
      return peaks_[step] + (step < second.step ? second.visit.weights.bytes : 0) +
             (step > first.step ? first.visit.gradients.bytes : 0);
    };
    std::int64_t peak = 0;
    for (std::size_t step = first.step; step <= second.step; ++step)
      peak = std::max(peak, with_copies(step));
    SweepStaging& staging = choice.staging.at(static_cast<std::size_t>(first.visit.sweep));
    if (!second.follows || (budget ? peak > *budget : staging != SweepStaging::overlapped))
      continue;

    for (std::size_t step = first.step; step <= second.step; ++step)
      peaks_[step] = with_copies(step);
    staging = SweepStaging::overlapped;
    choice.peak_bytes = std::max(choice.peak_bytes, peak);
    choice.seconds -= std::min(second.visit.weights.seconds, first.visit.seconds) +
                      std::min(first.visit.gradients.seconds, second.visit.seconds);
  }
}

}  // namespace koila
