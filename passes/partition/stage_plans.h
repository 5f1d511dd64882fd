#pragma once

#include <optional>

#include "passes/partition/compiled.h"
#include "runtime/plan/machine.h"

namespace koila {

/// A plan for each stage of a pipeline, with only its own weights. `whole` gives the settings and
/// all the weights; `step` and `eval` have been through the passes. The stages' schedules belong
/// together by number. Throws BudgetError unless one of them fits the budget on every stage.
Compiled plan_stages(const Compiled& whole, const Graph& step, const std::optional<Graph>& eval,
                     int stages, const Machine& machine);

}  // namespace koila
