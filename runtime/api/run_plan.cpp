#include "runtime/api/run_plan.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>

#include "runtime/api/engine.h"
#include "runtime/api/trim_outputs.h"
#include "runtime/distributed/rank_plan.h"
#include "runtime/distributed/step_coordinator.h"
#include "runtime/execute/scale_search.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/plan/plan_file.h"
#include "runtime/plan/provenance.h"
#include "runtime/plan/ranks.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// The caller's gradients stand where a loss scale would. This brings the largest to about 1, from
/// where float16 has room on both sides, and returns the factor.
double normalise(NamedTensors& gradients) {
  const double largest = largest_magnitude(gradients);
  if (largest == 0 || !std::isfinite(largest)) return 1;
  const double scale = std::min(std::exp2(-std::logb(largest)), ScaleSearch::kMost);
  for (auto& [name, gradient] : gradients) gradient = gradient.mul(scale);
  return scale;
}

}  // namespace

WeightSource weights_from(NamedTensors weights) {
  return [weights = std::move(weights)](const Buffer& buffer, const at::Tensor& into) {
    const auto found = weights.find(buffer.name);
    if (found == weights.end() || found->second.sizes() != into.sizes() ||
        found->second.dtype() != into.dtype()) {
      fail("there is no weight '", buffer.name, "' of type ", buffer.dtype, " ", buffer.shape);
    }
    into.copy_(found->second.detach());
  };
}

std::shared_ptr<Engine> make_engine(Plan plan, const WeightSource& weights,
                                    const RunnerOptions& options, std::shared_ptr<Group> group) {
  if (!group) group = std::make_shared<Group>();
  StepCoordinator::check(plan, *group);
  const bool is_distributed = stage_of(plan) || !shares_of(plan).empty();
  // Weights that were made in InferenceMode could never train.
  const c10::InferenceMode ordinary(false);
  auto engine = std::make_shared<Engine>(std::move(plan), weights, options);
  if (is_distributed) engine->join(std::move(group));
  return engine;
}

std::shared_ptr<Engine> load_engine(const std::filesystem::path& plan, const RunnerOptions& options,
                                    bool with_eval, std::shared_ptr<Group> group) {
  RunnerOptions own = options;
  PlanFile file = group ? read_rank_plan(plan, *group, own) : read_plan(plan);
  if (!with_eval) file.plan.eval.reset();
  // What parsing took goes back to the system before the weights come.
  make_host_pool()->trim();
  const WeightSource weights = weights_beside(plan, file);
  try {
    return make_engine(std::move(file.plan), weights, own, std::move(group));
  } catch (const BudgetError&) {
    throw;
  } catch (const Error& error) {
    fail(plan.string(), ": ", error.what());
  }
}

void check_float16_range(const Plan& plan, const NamedTensors& results) {
  if (!plan.objective.contains(kFloat16)) return;
  for (const auto& [name, tensor] : results) {
    if (std::isfinite(largest_magnitude({{name, tensor}}))) continue;
    fail("'", name, "' is not finite. Check the data, or compile with --precision bf16: float16 ",
         "ends at 65,504");
  }
}

RunReport run_step(Runner& runner, const NamedTensors& inputs, Profile* profile) {
  Engine& engine = runner.engine();
  Entry& entry = engine.entry();
  NamedTensors output_gradients;
  for (const BufferId id : entry.ids(Role::output_gradient)) {
    const std::string& name = entry.buffer(id).name;
    const auto found = inputs.find("grad/" + name);
    if (found != inputs.end()) output_gradients[name] = found->second;
  }
  if (const auto wanted = entry.ids(Role::output_gradient);
      !wanted.empty() && output_gradients.empty()) {
    fail("the plan has no loss, so the inputs must hold the gradient to send back, as 'grad/",
         entry.buffer(wanted.front()).name, "'. Or compile with --loss or --inference");
  }
  // An output with no gradient is unused, so a misspelt name must not pass.
  for (const auto& [name, tensor] : inputs) {
    constexpr std::string_view kPrefix = "grad/";
    if (entry.pauses() && name.starts_with(kPrefix) &&
        !output_gradients.contains(name.substr(kPrefix.size()))) {
      fail("the inputs hold '", name, "', but the plan has no such output to send it back from");
    }
  }

  const double scale = engine.plan().objective.contains(kFloat16) ? normalise(output_gradients) : 1;
  runner.zero_grad();
  const Engine::Stepped stepped = engine.step(entry, inputs, output_gradients, profile);
  RunReport report{.peak_bytes = runner.budget().peak_bytes(),
                   .planned_peak_bytes = stepped.planned_peak_bytes,
                   .chunks = stepped.result.chunks,
                   .restarts = stepped.restarts};
  const auto add = [&report](const std::string& name, const at::Tensor& tensor) {
    if (tensor.defined()) report.tensors[name] = tensor;
  };
  add("loss", stepped.result.loss);
  for (const auto& [name, tensor] : trim_outputs(stepped.result).outputs)
    add("output/" + name, tensor);
  for (const auto& [name, tensor] : stepped.result.input_gradients) add("grad/" + name, tensor);
  for (const auto& [name, tensor] : runner.named_parameters()) add("grad/" + name, tensor.grad());
  for (const auto& [name, tensor] : runner.named_buffers()) add("state/" + name, tensor);
  for (const auto& [name, tensor] : report.tensors) {
    if (scale != 1 && name.starts_with("grad/")) tensor.div_(scale);
  }
  if (entry.pauses() || !entry.differentiates()) check_float16_range(engine.plan(), report.tensors);
  return report;
}

}  // namespace koila
