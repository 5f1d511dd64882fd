#include "tools/driver/recording/recorded_plan.h"

#include <ATen/ops/empty.h>

#include <nlohmann/json.hpp>
#include <sstream>
#include <utility>

#include "compiler/import/torch/recording.h"
#include "runtime/api/engine.h"
#include "runtime/execute/binding.h"
#include "runtime/plan/plan_file.h"
#include "runtime/support/fail.h"
#include "tools/driver/calibrate/calibrate.h"
#include "tools/driver/compile/summary.h"
#include "tools/driver/report/report.h"
#include "tools/driver/report/views.h"

namespace koila {
namespace {

/// An input that nothing reads. By it, the planner and the reports allow for what is held.
constexpr const char* kHeld = "the optimiser's state, earlier gradients and other weights";

}  // namespace

RecordedPlan::RecordedPlan(StepMemory memory, std::string_view recording, const std::string& model,
                           std::int64_t held_bytes, std::int64_t prepaid_bytes)
    : memory_(std::move(memory)) {
  Recording step = import_recording(recording);
  inputs_ = std::move(step.inputs);
  outputs_ = std::move(step.outputs);
  sizes_ = std::move(step.sizes);
  step.graph.leaves.push_back(
      {step.graph.add_value({DType::u8, {held_bytes}}), Role::input, kHeld});
  PlanOptions options{.objective = {.inference = true},
                      .model = model,
                      .device = memory_.device(),
                      .budget_bytes = memory_.resolved().bytes + prepaid_bytes};
  options.objective.gradients = outputs_;
  options.objective.gradients.resize(step.gradients);
  try {
    load(make_plan(std::move(step.graph), options).plan);
  } catch (const BudgetError& error) {
    throw BudgetError(error.what(), error.required_bytes() - prepaid_bytes);
  }
}

RecordedPlan::RecordedPlan(StepMemory memory, std::string_view saved) : memory_(std::move(memory)) {
  const std::size_t end = saved.find('\n');
  const nlohmann::json header = nlohmann::json::parse(saved.substr(0, end));
  header.at("inputs").get_to(inputs_);
  header.at("outputs").get_to(outputs_);
  for (const nlohmann::json& size : header.at("sizes"))
    sizes_.push_back(parse_size(size.get<std::string>()));
  load(plan_from_json(saved.substr(end + 1)).plan);
}

std::string RecordedPlan::save() const {
  std::vector<std::string> sizes;
  sizes.reserve(sizes_.size());
  for (const Size& size : sizes_) sizes.push_back(size.text());
  const nlohmann::json header{{"inputs", inputs_}, {"outputs", outputs_}, {"sizes", sizes}};
  return header.dump() + '\n' + to_json({plan(), "none"});
}

void RecordedPlan::load(Plan plan) {
  buffers_ = plan.main.buffers;
  for (Buffer& buffer : plan.main.buffers) {
    if (is_weight(buffer.role)) buffer.role = Role::input;
    if (buffer.role == Role::gradient) buffer.role = Role::output;
    if (buffer.name == kHeld) buffer.shape = {0};
  }
  engine_ = std::make_shared<Engine>(std::move(plan), WeightSource(),
                                     RunnerOptions{.shared_budget = memory_.budget()});
}

Plan RecordedPlan::plan() const {
  Plan plan = engine_->plan();
  plan.main.buffers = buffers_;
  return plan;
}

std::optional<std::vector<std::int64_t>> RecordedPlan::sizes(
    const std::vector<std::vector<std::int64_t>>& shapes) const try {
  NamedShapes named{{kHeld, {0}}};
  for (std::size_t i = 0; i < inputs_.size(); ++i) named[inputs_[i]] = shapes.at(i);
  return evaluate(sizes_, bind_inputs(engine_->plan().main, named));
} catch (const Error&) {
  return std::nullopt;
}

RecordedPlan::Results RecordedPlan::run(const std::vector<at::Tensor>& inputs,
                                        std::int64_t held_bytes,
                                        const std::vector<std::size_t>& prepaid,
                                        std::function<void()> poll) const {
  NamedTensors named{{kHeld, at::empty({0}, at::kByte)}};
  for (std::size_t i = 0; i < inputs_.size(); ++i) named[inputs_[i]] = inputs.at(i);
  std::set<std::string> elsewhere;
  for (const std::size_t position : prepaid) elsewhere.insert(inputs_.at(position));
  const Charge held = memory_.hold(held_bytes);
  try {
    StepResult result = engine_->call(named, std::move(elsewhere), std::move(poll));
    Results results{.chunks = result.chunks};
    for (const std::string& name : outputs_) results.outputs.push_back(result.outputs.at(name));
    return results;
  } catch (const BudgetError& error) {
    const std::int64_t unheld = std::max<std::int64_t>(held_bytes - memory_.resolved().bytes, 0);
    throw BudgetError(error.what(), error.required_bytes() + unheld);
  }
}

std::string RecordedPlan::summary() const {
  std::ostringstream text;
  calibrate_for(plan());
  print_summary(text, {{plan()}, memory_.resolved()}, {});
  return text.str();
}

std::string RecordedPlan::report() const {
  const Plan whole = plan();
  calibrate_for(whole);
  return report_of(whole, whole.budget_bytes).dump();
}

std::string RecordedPlan::page() const {
  const Plan whole = plan();
  return html_view(report_of(whole, whole.budget_bytes), curves_of(whole, whole.budget_bytes));
}

}  // namespace koila
