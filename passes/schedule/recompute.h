#pragma once

#include <cmath>

#include "passes/schedule/residency.h"

namespace koila {

/// The search adds no more work than this many times the step's own. Beyond that, memory falls
/// slowly while the plan's size and time grow with the square of the depth.
constexpr double kMaxRecomputeFactor = 5;

/// Recomputes each pointwise value that follows from one value which is in memory anyway. That
/// costs less than writing it out and reading it back.
void recompute_cheap_values(Residency& residency);

/// At the peak, drops the value that frees most bytes for the time that it adds, and repeats until
/// the peak is at most `room`, or stops falling. Then gives back what still fits. It gives
/// up once the step is too slow to take less than `seconds_to_beat`.
void recompute_to_fit(Residency& residency, std::int64_t room, double seconds_to_beat = HUGE_VAL);

}  // namespace koila
