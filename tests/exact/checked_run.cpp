#include "tests/exact/checked_run.h"

#include <ATen/Parallel.h>
#include <doctest/doctest.h>

#include <algorithm>

#include "runtime/cost/simulate.h"
#include "runtime/plan/plan_file.h"
#include "tests/exact/reference.h"

namespace koila {

PlanOptions options_for(const Graph& graph, bool backward) {
  PlanOptions options{.objective = {.inference = !backward}, .model = "test"};
  for (const Leaf& leaf : graph.leaves) {
    if (backward && leaf.role == Role::input && is_floating(graph.type(leaf.value).dtype)) {
      options.objective.grad_inputs.push_back(leaf.name);
    }
  }
  return options;
}

RunReport checked_run(const Plan& plan, const Graph& graph, const NamedTensors& leaves,
                      const NamedTensors& wanted, double tolerance,
                      std::optional<std::int64_t> budget) {
  const Setting setting{plan, plan.main, hints_of(plan), this_machine(plan.device != "cpu")};
  const std::int64_t bytes = budget.value_or(leanest(setting).peak_bytes);
  at::set_num_threads(setting.machine.threads);
  Plan stored = plan_from_json(to_json({plan, "weights"})).plan;
  stored.eval.reset();
  Runner runner(make_engine(std::move(stored), weights_from(with_role(graph, leaves, true)),
                            {.budget = std::to_string(bytes)}));
  RunReport report = run_step(runner, with_role(graph, leaves, false));
  check_close(report.tensors, wanted, tolerance);

  const Choice choice = choose(setting, bytes);
  std::int64_t certain = 0;  // the planned peak, if no kernel takes scratch
  for (const TraceEvent& event : trace(setting, choice).events) {
    // A GPU's blocks for staging grow as its calls come.
    const std::int64_t bounds = event.scratch_bytes + reserve_bytes(setting.machine) +
                                (setting.machine.cuda ? event.staging_bytes : 0);
    certain = std::max(certain, event.live_bytes - bounds);
  }
  CHECK(report.restarts == 0);
  CHECK(report.peak_bytes <= choice.peak_bytes);
  CHECK(report.peak_bytes >= certain);
  return report;
}

}  // namespace koila
