#include "tools/driver/recording/recorded_plan.h"

#include <ATen/ops/empty.h>

#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <utility>

#include "compiler/import/torch/recording.h"
#include "runtime/api/engine.h"
#include "runtime/execute/binding.h"
#include "runtime/plan/plan_file.h"
#include "runtime/support/fail.h"
#include "tools/driver/calibrate/calibrate.h"
#include "tools/driver/compile/plan_or_spill.h"
#include "tools/driver/compile/summary.h"
#include "tools/driver/report/report.h"
#include "tools/driver/report/views.h"

namespace koila {
namespace {

/// An input that nothing reads. By it, the planner and the reports allow for what is held.
constexpr const char* kHeld = "the optimiser's state, earlier gradients and other weights";

std::map<std::string, std::size_t> positions_of(const std::vector<std::string>& names) {
  std::map<std::string, std::size_t> positions;
  for (const std::string& name : names) positions.emplace(name, positions.size());
  return positions;
}

}  // namespace

RecordedPlan::RecordedPlan(StepMemory memory, std::string_view recording, const std::string& model,
                           std::int64_t held_bytes, std::int64_t prepaid_bytes,
                           const std::string& spill, const std::vector<std::size_t>& spilled_inputs,
                           const std::vector<std::size_t>& spilled_outputs,
                           const std::string& dry_device)
    : memory_(std::move(memory)) {
  Recording step = import_recording(recording);
  inputs_ = std::move(step.inputs);
  outputs_ = std::move(step.outputs);
  sizes_ = std::move(step.sizes);
  step.graph.leaves.push_back(
      {step.graph.add_value({DType::u8, {held_bytes}}), Role::input, kHeld});
  PlanOptions options{.objective = {.inference = true},
                      .model = model,
                      .device = dry_device.empty() ? memory_.device() : dry_device,
                      .budget_bytes = memory_.resolved().bytes + prepaid_bytes,
                      .spill = spill,
                      .stream = !spill.empty()};
  std::set<std::pair<Role, std::string>> spilled;
  for (const std::size_t i : spilled_inputs) spilled.emplace(Role::parameter, inputs_.at(i));
  for (const std::size_t i : spilled_outputs) spilled.emplace(Role::gradient, outputs_.at(i));
  options.place = [&](Program& program) {
    for (Buffer& buffer : program.buffers) {
      buffer.spilled =
          (buffer.spilled && buffer.name != kHeld) || spilled.contains({buffer.role, buffer.name});
    }
  };
  options.objective.gradients = outputs_;
  options.objective.gradients.resize(step.gradients);
  try {
    Plan plan = plan_or_spill(std::move(step.graph), options).plan;
    if (dry_device.empty()) {
      load(std::move(plan));
    } else {
      dry_ = std::move(plan);
    }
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
    if (is_weight(buffer.role) && !buffer.spilled) buffer.role = Role::input;
    if (buffer.role == Role::gradient && !buffer.spilled) buffer.role = Role::output;
    if (buffer.name == kHeld) buffer.shape = {0};
  }
  engine_ = std::make_shared<Engine>(std::move(plan), WeightSource(),
                                     RunnerOptions{.shared_budget = memory_.budget()});
}

Plan RecordedPlan::plan() const {
  if (dry_) return *dry_;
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
                                        std::function<void()> poll, const Visit& visit) const {
  NamedTensors named{{kHeld, at::empty({0}, at::kByte)}};
  for (std::size_t i = 0; i < inputs_.size(); ++i) named[inputs_[i]] = inputs.at(i);
  std::set<std::string> elsewhere;
  for (const std::size_t position : prepaid) elsewhere.insert(inputs_.at(position));
  Exchange exchange;
  if (visit) {
    exchange = [&, input_at = positions_of(inputs_), output_at = positions_of(outputs_)](
                   const std::vector<std::string>& needed, const NamedTensors& finished) {
      std::vector<std::size_t> weights;
      weights.reserve(needed.size());
      for (const std::string& name : needed) weights.push_back(input_at.at(name));
      std::map<std::size_t, at::Tensor> gradients;
      for (const auto& [name, gradient] : finished) gradients[output_at.at(name)] = gradient;
      visit(weights, gradients);
    };
  }
  const Charge held = memory_.hold(held_bytes);
  try {
    StepResult result =
        engine_->call(named, std::move(elsewhere), std::move(poll), std::move(exchange));
    Results results{.chunks = result.chunks};
    for (const std::string& name : outputs_) results.outputs.push_back(result.outputs[name]);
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
