#pragma once

#include "compiler/ir/graph.h"
#include "runtime/plan/machine.h"

namespace koila {

/// The program of a differentiated graph, with a few schedules from the fastest to the floor: one
/// that keeps everything, the best that was found for plan.budget_bytes, one with room for a larger
/// batch, and the floor. The first and the last do not depend on the budget, so neither does the
/// floor. Throws BudgetError below it.
///
/// `plan` gives the settings. Unless `is_eval`, its `main` is the program that is being made. If
/// `is_recorded`, the weights stay where that program has them, and no run has another budget.
Program plan_program(const Graph& graph, const Plan& plan, const Machine& machine, bool is_eval,
                     bool is_recorded = false);

/// The program with one schedule, which has no sweep.
Program unchunked_program(const Graph& graph, const Machine& machine);

}  // namespace koila
