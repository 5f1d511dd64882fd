#pragma once

#include "passes/pipeline.h"
#include "runtime/api/run_plan.h"

namespace koila {

/// Differentiates by every floating input too.
PlanOptions options_for(const Graph& graph, bool backward);

/// Runs the plan, by way of its JSON, in `budget` or else at its floor. Checks the results, and
/// that the allocator's peak is the planned one, less scratch and reserve that went unused.
RunReport checked_run(const Plan& plan, const Graph& graph, const NamedTensors& leaves,
                      const NamedTensors& wanted, double tolerance,
                      std::optional<std::int64_t> budget = std::nullopt);

}  // namespace koila
