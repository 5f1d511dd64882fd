#pragma once

// Which of a program's inputs, outputs and weights lie outside the budget.

#include <cstdint>

#include "runtime/cost/simulate.h"

namespace koila {

/// Lets the main program stream its inputs, and if it has no gradients, its outputs.
void allow_streaming(Plan& plan);

/// Spills the frozen weights that do not fit `budget` beside the step, or that are worth less than
/// the room they take. A plan with nowhere to spill, and a budget that has the room, keep them all.
/// Under a budget of 0 it spills all it can, and under INT64_MAX none. For those, the plan needs no
/// schedule.
void place_weights(Plan& plan, const Machine& machine, std::int64_t budget);

/// Marks each buffer as the one of its role and name is marked in `from`.
void copy_placement(const Program& from, Program& to);

/// What spilling saves of a program's own buffers, at most. The largest weight must still be
/// staged.
std::int64_t spared_bytes(const Setting& setting, Streaming streaming);

/// The least budget of the main program, wherever its weights are now.
std::int64_t floor_bytes(const Setting& setting);

}  // namespace koila
