#include "koila/runner.h"

#include <c10/core/GradMode.h>

#include <charconv>
#include <string_view>
#include <utility>

#include "runtime/api/autograd.h"
#include "runtime/api/checkpoint.h"
#include "runtime/api/engine.h"
#include "runtime/api/run_plan.h"
#include "runtime/api/trim_outputs.h"
#include "runtime/io/checkpoint_names.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/plan/ranks.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr const char* kSeedKey = "koila.seed";
constexpr const char* kStepKey = "koila.step";

/// Leaves `number` as it is if the file does not have the key.
template <class Number>
void read_number(const std::filesystem::path& path, const TensorFile& file, const char* key,
                 Number& number) {
  const auto found = file.metadata.find(key);
  if (found == file.metadata.end()) return;
  const char* end = found->second.data() + found->second.size();
  const auto [stop, problem] = std::from_chars(found->second.data(), end, number);
  if (problem != std::errc() || stop != end) fail(path.string(), ": ", key, " is not a number");
}

}  // namespace

at::Tensor StepResult::output() const {
  if (outputs.size() == 1) return outputs.begin()->second;
  std::string names;
  for (const auto& [name, tensor] : outputs) names += concat(names.empty() ? ": " : ", ", name);
  fail("output() needs a plan with one output, and this one has ", outputs.size(), names);
}

Runner::Runner(const std::filesystem::path& plan, const RunnerOptions& options)
    : engine_(load_engine(plan, options)) {}

StepResult Runner::step(const NamedTensors& inputs) {
  Entry& entry = engine_->entry();
  if (entry.pauses()) {
    fail("the plan of ", engine_->plan().model,
         " has no loss, so step() cannot train it. Call forward(), and backward() on your own "
         "loss, or compile it with --loss");
  }
  if (entry.differentiates()) refuse_hooks(engine_->weights().trained());
  StepResult result = trim_outputs(engine_->step(entry, inputs).result);
  if (!entry.differentiates()) {
    check_float16_range(engine_->plan(), {{"loss", result.loss}});
    check_float16_range(engine_->plan(), result.outputs);
  }
  return result;
}

StepResult Runner::forward(const NamedTensors& inputs) {
  return trim_outputs(forward_in_autograd(engine_, inputs));
}

bool Runner::scales_loss() const { return engine_->scales_loss(); }
void Runner::set_loss_scale(std::optional<double> scale) { engine_->set_loss_scale(scale); }

std::vector<at::Tensor> Runner::parameters() const {
  std::vector<at::Tensor> tensors;
  for (const auto& [name, tensor] : engine_->weights().trained()) tensors.push_back(tensor);
  return tensors;
}

NamedTensors Runner::named_parameters() const { return engine_->weights().trained(); }

NamedTensors Runner::frozen_parameters() const {
  NamedTensors frozen = engine_->weights().with_role(Role::parameter);
  for (const auto& [name, tensor] : engine_->weights().trained()) frozen.erase(name);
  return frozen;
}

NamedTensors Runner::named_buffers() const { return engine_->weights().with_role(Role::state); }

void Runner::zero_grad() {
  for (const auto& [name, tensor] : engine_->weights().trained()) tensor.mutable_grad().reset();
}

void Runner::train(bool on) { engine_->set_training(on); }
bool Runner::is_training() const { return engine_->is_training(); }

std::vector<InputInfo> Runner::inputs() const {
  const Entry& entry = engine_->entry();
  std::vector<InputInfo> inputs;
  for (const BufferId id : entry.ids(Role::input)) {
    const Buffer& buffer = entry.buffer(id);
    InputInfo& input = inputs.emplace_back(InputInfo{buffer.name, scalar_type_of(buffer.dtype)});
    input.batch_axis = buffer.batch_axis;
    for (const Size& size : buffer.shape) input.shape.push_back(size.constant().value_or(-1));
  }
  return inputs;
}

std::int64_t Runner::required_bytes(const NamedShapes& shapes) const {
  return engine_->required_bytes(shapes);
}

const MemoryBudget& Runner::budget() const { return engine_->budget(); }
RandomState Runner::random_state() const { return engine_->random_state(); }
void Runner::set_random_state(const RandomState& state) { engine_->set_random_state(state); }

NamedTensors read_tensors(const std::filesystem::path& path) { return load_tensors(path); }

TensorFile checkpoint_of(const Runner& runner) {
  const RandomState random = runner.random_state();
  TensorFile file{
      runner.named_parameters(),
      {{kSeedKey, std::to_string(random.seed)}, {kStepKey, std::to_string(random.step)}}};
  file.tensors.merge(NamedTensors(runner.engine().weights().updated()));
  return file;
}

void Runner::save(const std::filesystem::path& checkpoint) const {
  AtomicFile file(checkpoint);
  write_tensors(file, checkpoint_of(*this));
  file.commit();
}

void Runner::load(const std::filesystem::path& checkpoint) {
  const TensorFile file = map_tensors(checkpoint);
  const NamedTensors ours = checkpoint_of(*this).tensors;
  const std::string misfit =
      concat(checkpoint.string(), " is not a checkpoint of ", engine_->plan().model, ": ");
  for (const auto& [name, tensor] : ours) {
    const auto found = file.tensors.find(name);
    if (found == file.tensors.end() || found->second.sizes() != tensor.sizes() ||
        found->second.dtype() != tensor.dtype()) {
      fail(misfit, "it has no '", name, "' of type ", type_text(tensor.scalar_type()), " ",
           tensor.sizes());
    }
  }
  const bool has_a_part = stage_of(engine_->plan()).has_value();
  for (const auto& [name, tensor] : file.tensors) {
    if (ours.contains(name) || has_a_part || is_optimizer_state(name)) continue;
    fail(misfit, "it has '", name, "', which this plan neither trains nor updates");
  }
  RandomState random = random_state();
  read_number(checkpoint, file, kSeedKey, random.seed);
  read_number(checkpoint, file, kStepKey, random.step);

  // Read again, since pages of the mapping would count as a second copy of the weights.
  const WeightSource source = weights_from(checkpoint);
  const c10::NoGradGuard no_grad;
  for (const auto& [name, tensor] : ours) {
    const at::Tensor host = tensor.is_cpu() ? tensor.contiguous() : tensor.cpu().contiguous();
    const Shape shape(tensor.sizes().begin(), tensor.sizes().end());
    source({.name = name, .dtype = dtype_of(tensor.scalar_type()), .shape = shape}, host);
    tensor.copy_(host);
  }
  set_random_state(random);
}

}  // namespace koila
