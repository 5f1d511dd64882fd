#include "runtime/api/autograd.h"

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "runtime/api/engine.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr const char* kRecord = "record";

/// What a node knows of its call. Its operands are the inputs, then the parameters. Its results
/// are the outputs, then the loss.
struct Record : torch::CustomClassHolder {
  std::shared_ptr<Engine> engine;
  Entry* entry = nullptr;
  std::shared_ptr<SavedForward> saved;  // null if the program has no gradients
  std::vector<std::string> inputs;
  std::vector<std::string> parameters;
  std::vector<std::string> outputs;

  [[nodiscard]] bool has(Role role, const std::string& name) const {
    return std::ranges::any_of(entry->ids(role),
                               [&](BufferId id) { return entry->buffer(id).name == name; });
  }
};

void check_differentiable(const Record& record, const AutogradContext& context) {
  if (c10::GradMode::is_enabled()) {
    fail("create_graph is not supported: Koila's gradients cannot be differentiated again");
  }
  if (!record.saved) {
    fail("backward() reached a call of ", record.engine->plan().model,
         " in eval mode or with an inference plan, which has no gradients");
  }
  for (std::size_t i = 0; i < record.inputs.size(); ++i) {
    const std::string& name = record.inputs[i];
    if (context.needs_input_grad(i) && !record.has(Role::input_gradient, name)) {
      fail("input '", name, "' of ", record.engine->plan().model,
           " requires a gradient that the plan does not compute. Compile with --grad-input ", name,
           ", or detach() it");
    }
  }
  Engine::check_unchanged(*record.saved);
}

struct KoilaForward : torch::autograd::Function<KoilaForward> {
  /// The call has already run. This only ties its results to its operands.
  static variable_list forward(AutogradContext* context, at::TensorList operands,
                               const c10::intrusive_ptr<Record>& record, const StepResult& result) {
    context->saved_data[kRecord] = c10::IValue::make_capsule(record);
    context->set_materialize_grads(false);
    if (record->saved) context->save_for_backward(operands.slice(0, record->inputs.size()).vec());
    variable_list results;
    variable_list constant;
    for (const auto& [name, output] : result.outputs) {
      results.push_back(output);
      // Beside a loss no output has a gradient, constant or not, so backward has to hear of one.
      const bool beside_loss = result.loss.defined();
      if (record->saved && !beside_loss && !record->has(Role::output_gradient, name)) {
        constant.push_back(output);
      }
    }
    if (result.loss.defined()) results.push_back(result.loss);
    context->mark_non_differentiable(constant);
    return results;
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    const auto record =
        c10::static_intrusive_pointer_cast<Record>(context->saved_data.at(kRecord).toCapsule());
    return differentiate(record.get(), context, incoming);
  }

  static variable_list differentiate(const Record* record, AutogradContext* context,
                                     const variable_list& incoming) {
    check_differentiable(*record, *context);

    variable_list outgoing(record->inputs.size() + record->parameters.size() + 2);
    if (std::ranges::none_of(incoming, [](const at::Tensor& one) { return one.defined(); })) {
      return outgoing;
    }
    NamedTensors inputs;
    const variable_list saved = context->get_saved_variables();
    for (std::size_t i = 0; i < saved.size(); ++i) inputs[record->inputs[i]] = saved[i];
    NamedTensors output_gradients;
    for (std::size_t i = 0; i < record->outputs.size(); ++i) {
      const std::string& name = record->outputs[i];
      if (incoming[i].defined() && !record->has(Role::output_gradient, name)) {
        fail("a gradient has reached output '", name, "' of ", record->engine->plan().model,
             ", whose plan differentiates only its loss. Compile it with no loss, or detach() the "
             "output");
      }
      output_gradients[name] = incoming[i];
    }
    const bool has_loss = incoming.size() > record->outputs.size();
    StepGradients gradients = record->engine->backward(
        *record->saved, inputs, has_loss ? incoming.back() : at::Tensor(), output_gradients);

    auto next = outgoing.begin();
    for (const std::string& name : record->inputs) {
      const at::Tensor& gradient = gradients.inputs[name];
      *next++ = gradient.defined() ? gradient.to(inputs.at(name).device()) : gradient;
    }
    for (const std::string& name : record->parameters) *next++ = gradients.parameters.at(name);
    return outgoing;
  }
};

}  // namespace

StepResult forward_in_autograd(const std::shared_ptr<Engine>& engine, const NamedTensors& inputs) {
  Entry& entry = engine->entry();
  const auto record = c10::make_intrusive<Record>();
  record->engine = engine;
  record->entry = &entry;
  variable_list operands;
  for (const BufferId id : entry.ids(Role::input)) {
    const std::string& name = record->inputs.emplace_back(entry.buffer(id).name);
    operands.push_back(inputs.contains(name) ? inputs.at(name) : at::Tensor());
  }
  for (const BufferId id : entry.ids(Role::gradient)) {
    const std::string& name = record->parameters.emplace_back(entry.buffer(id).name);
    operands.push_back(engine->weights().trained().at(name));
  }
  const bool recorded =
      c10::GradMode::is_enabled() && std::ranges::any_of(operands, [](const at::Tensor& operand) {
        return operand.defined() && operand.requires_grad();
      });
  const bool keep = recorded && entry.differentiates();
  for (std::size_t i = 0; keep && i < record->inputs.size(); ++i) {
    if (!operands[i].defined() || !operands[i].is_inference()) continue;
    fail("input '", record->inputs[i], "' was made in InferenceMode, so clone() it to train on it");
  }

  auto [result, saved] = engine->forward(entry, inputs, keep);
  if (!recorded) return std::move(result);
  record->saved = std::move(saved);
  for (const auto& [name, output] : result.outputs) record->outputs.push_back(name);
  const variable_list results = KoilaForward::apply(at::TensorList(operands), record, result);
  auto next = results.begin();
  for (auto& [name, output] : result.outputs) output = *next++;
  if (result.loss.defined()) result.loss = *next;
  return std::move(result);
}

void refuse_hooks(const NamedTensors& parameters) {
  for (const auto& [name, parameter] : parameters) {
    const auto* meta = torch::autograd::impl::get_autograd_meta(parameter);
    if (meta == nullptr || !meta->cpp_hooks_list_) continue;
    // A hook that has been removed leaves an empty function.
    if (std::ranges::any_of(*meta->cpp_hooks_list_, [](const auto& hook) { return !!hook; })) {
      fail("'", name, "' has a hook, which step() cannot call. Call forward(), and backward() on ",
           "its loss");
    }
  }
}

}  // namespace koila
