#pragma once

// Which of a program's inputs, outputs and weights lie outside the budget.

#include <cstdint>

#include "runtime/cost/simulate.h"

namespace koila {

/// Lets the main program stream its inputs, and if it has no gradients, its outputs.
void allow_streaming(Plan& plan);

/// Spills the weights that train, with their gradients and the optimiser's state, if the step does
/// not fit `budget` otherwise. Then spills the frozen weights that do not fit beside the step, or
/// that are worth less than the room they take. A plan with nowhere to spill keeps them all. Under
/// a budget of 0 it spills all it can, and under INT64_MAX none. For those, the plan needs no
/// schedule.
void place_weights(Plan& plan, const Machine& machine, std::int64_t budget);

/// Marks each buffer as the one of its role and name is marked in `from`.
void copy_placement(const Program& from, Program& to);

/// Or gradient. Some call has to stage it.
std::int64_t largest_spilled_weight(const Setting& setting);

/// What spilling saves of a program's own buffers, at most.
std::int64_t spared_bytes(const Setting& setting, Streaming streaming);

/// The highest peak of a program's parts, in that budget. It is 0 if there are none.
std::int64_t peak_of_parts(const Setting& setting, std::int64_t budget);

/// The least budget of a program and its parts, with the weights where they are.
std::int64_t floor_with_parts(const Setting& setting);

/// The least budget of the main program, wherever its weights are now.
std::int64_t floor_bytes(const Setting& setting);

}  // namespace koila
