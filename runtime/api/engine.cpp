#include "runtime/api/engine.h"

#include <ATen/Parallel.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/api/saved_forward.h"
#include "runtime/cost/placement.h"
#include "runtime/distributed/step_coordinator.h"
#include "runtime/execute/binding.h"
#include "runtime/execute/profile.h"
#include "runtime/execute/unused_outputs.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/plan/parts.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// Whatever modes the caller is in, kernels run as they are and make ordinary tensors.
class PlainModes {
  c10::InferenceMode inference_{false};
  c10::NoGradGuard no_grad_;
  c10::impl::ExcludeDispatchKeyGuard keys_{c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                           c10::autocast_dispatch_keyset};
};

MemoryBudget budget_for(const Plan& plan, const RunnerOptions& options) {
  if (!options.shared_budget) {
    const std::string planned = plan.budget.empty() ? concat(plan.budget_bytes) : plan.budget;
    return MemoryBudget(options.budget.empty() ? planned : options.budget, plan.device);
  }
  if (!options.budget.empty()) fail("give a runner a budget or a shared budget, not both");
  const c10::Device device = options.shared_budget->state().pool().device();
  if (device.is_cuda() != plan.device.starts_with("cuda")) {
    fail(plan.model, " was compiled for ", plan.device, ", but the shared budget is on ", device);
  }
  return *options.shared_budget;
}

Plan with_optimizer(Plan plan, const RunnerOptions& options, const Budget& budget) {
  constexpr std::array<std::string_view, 4> kNames{"none", "sgd", "momentum", "adam"};
  const auto any_memory = [] { return FreeMemory{.bytes = INT32_MAX}; };
  if (!options.optimizer.empty()) {
    const auto* found = std::ranges::find(kNames, options.optimizer);
    if (found == kNames.end()) {
      fail("'", options.optimizer, "' is not an optimiser: use none, sgd, momentum or adam");
    }
    plan.optimizer = static_cast<Optimizer>(found - kNames.begin());
  } else if (budget.relative && plan.optimizer == Optimizer::none && !plan.budget.empty() &&
             !resolve_budget(plan.budget, any_memory).relative) {
    plan.optimizer = Optimizer::adam;
  }
  return plan;
}

std::int64_t reserved_bytes(const Plan& plan, const RunnerOptions& options, c10::Device device) {
  constexpr std::int64_t kMost = std::int64_t{1} << 56;
  if (options.reserve_bytes < 0 || options.reserve_bytes > kMost) {
    fail("a reserve of ", options.reserve_bytes, " bytes is out of range");
  }
  return options.reserve_bytes +
         optimizer_bytes({plan, plan.main, hints_of(plan), {.cuda = device.is_cuda()}});
}

/// The budget and the device may not be those that the plan was compiled for.
Plan fitted(Plan plan, const RunnerOptions& options, BudgetState& budget) {
  Machine machine = this_machine(budget.pool().device().is_cuda());
  machine.threads = at::get_num_threads();
  const std::int64_t room =
      budget.ledger().room() - std::max<std::int64_t>(options.reserve_bytes, 0);
  place_weights(plan, machine, room);
  return plan;
}

void check_type(const char* kind, const Buffer& buffer, const at::Tensor& tensor) {
  if (tensor.layout() != c10::kStrided || tensor.is_meta() || tensor.is_nested()) {
    fail(kind, " '", buffer.name, "' is not a dense tensor with data");
  }
  if (tensor.scalar_type() != scalar_type_of(buffer.dtype)) {
    fail(kind, " '", buffer.name, "' is ", type_text(tensor.scalar_type()),
         ", but the model takes ", buffer.dtype);
  }
}

void check_output_gradients(const Request& request, const NamedTensors& gradients) {
  for (const BufferId id : request.entry->ids(Role::output_gradient)) {
    const Buffer& buffer = request.entry->buffer(id);
    const auto found = gradients.find(buffer.name);
    if (found == gradients.end() || !found->second.defined()) continue;
    check_type("the gradient of output", buffer, found->second);
    const std::vector<std::int64_t> shape = evaluate(buffer.shape, request.key.sizes);
    if (found->second.sizes() != shape) {
      fail("the gradient of output '", buffer.name, "' has shape ", found->second.sizes(),
           ", but the output has ", shape_text(shape));
    }
  }
}

/// After this, adding to the gradients cannot fail.
void check_gradients_can_be_added(const NamedTensors& parameters) {
  for (const auto& [name, parameter] : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (gradient.defined() &&
        (gradient.layout() != c10::kStrided || gradient.sizes() != parameter.sizes() ||
         gradient.dtype() != parameter.dtype() || gradient.device() != parameter.device() ||
         !gradient.is_non_overlapping_and_dense())) {
      fail("the gradient that '", name, "' already has is not a dense tensor like it");
    }
  }
}

void add_gradients(const NamedTensors& parameters, const NamedTensors& gradients) {
  for (const auto& [name, gradient] : gradients) {
    const at::Tensor& parameter = parameters.at(name);
    if (!parameter.requires_grad() || !gradient.defined()) continue;
    if (parameter.grad().defined()) {
      parameter.grad().add_(gradient);
      HostBytes(parameter.grad().storage()).evict();
      HostBytes(gradient.storage()).evict();
    } else {
      parameter.mutable_grad() = gradient;
    }
  }
}

/// With no third tensor, since a commit may not allocate.
void swap_contents(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor x = a.view(-1).view(c10::kByte);
  const at::Tensor y = b.view(-1).view(c10::kByte);
  x.bitwise_xor_(y);
  y.bitwise_xor_(x);
  x.bitwise_xor_(y);
}

/// Leaves the earlier state in `updates`. It allocates nothing, but a GPU loads each kernel at
/// first use, which can fail. What has begun to commit must not start again.
void commit(const Weights& weights, const NamedTensors& gradients,
            const NamedTensors& updates) try {
  add_gradients(weights.trained(), gradients);
  for (const auto& [name, update] : updates) {
    const at::Tensor& state = weights.updated().at(name);
    swap_contents(state, update);
    state.unsafeGetTensorImpl()->bump_version();
  }
} catch (const std::exception& error) {
  if (!is_out_of_memory(error)) throw;
  fail("the device ran out of memory after a step had begun to change the gradients and buffers: ",
       error.what());
}

void watch_reads(SavedForward& saved, const Request& request, const Weights& weights,
                 const Execution& execution, const StepResult& result) {
  const std::vector<Buffer>& buffers = request.entry->program().buffers;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i];
    if (buffer.role == Role::input) {
      saved.watch("input", buffer.name, request.inputs.at(buffer.name));
    } else if (is_weight(buffer.role) && !weights.updated().contains(buffer.name)) {
      saved.watch("weight", buffer.name, weights.checked(buffer));
    } else if (buffer.role == Role::output && execution.backward_uses(static_cast<BufferId>(i))) {
      saved.watch("output", buffer.name, result.outputs.at(buffer.name));
    }
  }
}

}  // namespace

Engine::Engine(Plan plan, const WeightSource& source, const RunnerOptions& options)
    : budget_(budget_for(plan, options)),
      plan_(source ? fitted(with_optimizer(std::move(plan), options, budget_.state().budget()),
                            options, budget_.state())
                   : std::move(plan)),
      folders_{spill_folder(plan_), spill_folder(plan_)},
      weights_(plan_, source, budget_.state(),
               reserved_bytes(plan_, options, budget_.state().pool().device())),
      main_(plan_, plan_.main, budget_.state().pool().device(), weights_.bytes()),
      random_{.seed = options.seed} {
  if (!plan_.eval) return;
  eval_.emplace(plan_, *plan_.eval, budget_.state().pool().device(), weights_.bytes());
  if (eval_->pauses() || eval_->differentiates() || !eval_->ids(Role::update).empty()) {
    fail("the plan's eval program does more than run forward");
  }
}

void Engine::join(std::shared_ptr<Group> group) {
  coordinator_ =
      std::make_shared<StepCoordinator>(plan_, weights_, budget_.state(), std::move(group));
}

Entry& Engine::entry() { return !training_ && eval_ ? *eval_ : main_; }

void Engine::set_training(bool on) {
  if (!on && !eval_ && (main_.differentiates() || !main_.ids(Role::update).empty())) {
    fail("the plan of ", plan_.model, " has no eval mode");
  }
  training_ = on;
}

RandomState Engine::random_state() const {
  const std::scoped_lock lock(random_mutex_);
  return random_;
}

void Engine::set_random_state(const RandomState& state) {
  const std::scoped_lock lock(random_mutex_);
  random_ = state;
}

void Engine::advance_random_state(const Entry& entry) {
  if (&entry != &main_ || !entry.has_effects()) return;
  const std::scoped_lock lock(random_mutex_);
  random_.step = random_.step == INT64_MAX ? 0 : random_.step + 1;
}

void Engine::set_loss_scale(std::optional<double> scale) {
  if (scale && !(*scale >= 0x1p-126 && *scale <= 0x1p126)) {
    fail("a loss scale of ", *scale, " is out of range: it must be positive, and fit float32");
  }
  const std::scoped_lock lock(effects_mutex_);
  loss_scale_ = scale;
}

std::int64_t Engine::required_bytes(const NamedShapes& shapes) {
  Entry& current = entry();
  const Bindings known = coordinator_ ? coordinator_->even_sizes(current, shapes) : Bindings();
  ScheduleCache::Key key{bind_inputs(current.program(), shapes, known), at::get_num_threads()};
  for (const auto& [name, hint] : plan_.hints) {
    if (is_data_size(name) && !key.sizes.find(Symbol(name))) key.sizes.set(Symbol(name), hint);
  }
  std::int64_t most = current.schedule_cache().required_bytes(key);
  for (std::size_t i = 0; i < current.program().parts.size(); ++i)
    most = std::max(most, current.part(i).schedule_cache().required_bytes(key));
  return most;
}

std::unique_lock<std::mutex> Engine::lock_effects(const Entry& entry) {
  return entry.has_effects() ? std::unique_lock(effects_mutex_) : std::unique_lock<std::mutex>();
}

Request Engine::request_for(Entry& entry, const NamedTensors& inputs, const Bindings& known) const {
  NamedShapes shapes;
  for (const auto& [name, tensor] : inputs) {
    if (tensor.defined() && !tensor.is_nested()) shapes[name] = tensor.sizes().vec();
  }
  Request request{.entry = &entry,
                  .key = {bind_inputs(entry.program(), shapes, known), at::get_num_threads()},
                  .random = random_state(),
                  .folders = folders_};
  const c10::Device device = budget_.state().pool().device();
  request.key.host_inputs = !device.is_cpu();
  for (const BufferId id : entry.ids(Role::input)) {
    const Buffer& buffer = entry.buffer(id);
    const at::Tensor& input = request.inputs[buffer.name] = inputs.at(buffer.name);
    check_type("input", buffer, input);
    if (!input.is_cpu()) request.key.host_inputs = false;
    if (!is_plain(input) || (!input.is_cpu() && input.device() != device))
      request.key.streaming = Streaming::none;
  }
  return request;
}

std::int64_t Engine::attempt(const Request& request, SavedForward* saved, const Work& work) {
  BudgetState& budget = budget_.state();
  ScheduleCache& schedule_cache = request.entry->schedule_cache();
  if (coordinator_) coordinator_->prepare(request);
  std::int64_t prepaid = 0;
  for (const auto& [name, input] : request.inputs) {
    if (request.prepaid.contains(name) && is_plain(input))
      prepaid += charged_bytes(static_cast<std::int64_t>(input.nbytes()), input.is_cuda());
  }
  std::int64_t carried = 0;  // which this budget counts already
  for (const auto& [name, tensor] : request.carried)
    carried += charged_bytes(static_cast<std::int64_t>(tensor.nbytes()), tensor.is_cuda());
  for (std::int64_t restarts = 0;; ++restarts) {
    std::unique_ptr<Execution> execution;
    bool resumed = false;
    Choice choice;
    const Lease lease = budget.admit([&] {
      if (!resumed) execution = saved == nullptr ? nullptr : saved->take();
      std::optional<Fitting> fitting;
      if (execution) {
        const std::int64_t room = budget.ledger().room() + execution->account()->held() + carried;
        fitting = schedule_cache.refit(request.key, execution->choice(), room);
      }
      resumed = fitting.has_value();
      if (resumed) {
        execution->rechunk(fitting->choice);
      } else {
        execution.reset();
        const Ledger& ledger = budget.ledger();
        fitting = coordinator_
                      ? coordinator_->choose(request, ledger.room(), ledger.limit())
                      : schedule_cache.choose(request.key, ledger.room() + prepaid + carried,
                                              ledger.limit() + prepaid);
        execution = std::make_unique<Execution>(request, fitting->choice, budget.pool(),
                                                budget.open_account());
      }
      choice = fitting->choice;
      return Claim{execution->account(), fitting->bytes - prepaid - carried};
    });
    std::string cause;
    try {
      // Freed before the lease ends, or the next call in the queue would find less room.
      std::unique_ptr<Execution> running = std::move(execution);
      const auto scope = budget.pool().enter(running->account());
      work(running, resumed);
      return restarts;
    } catch (const std::exception& error) {
      // The coordinator starts a step again on all ranks at once.
      if (!is_out_of_memory(error) || coordinator_) throw;
      cause = error.what();
    }
    budget.pool().trim();
    schedule_cache.retreat(request.key, choice, cause);
  }
}

Engine::Stepped Engine::step(Entry& entry, const NamedTensors& inputs,
                             const NamedTensors& output_gradients, Profile* profile) {
  const PlainModes modes;
  const auto lock = lock_effects(entry);
  const NamedTensors given = with_unused_flags(entry, output_gradients);
  if (entry.scales_loss()) scale_search_.begin();
  std::optional<Stepped> stepped;
  const auto run = [&](const Bindings& known) {
    Stepped parts;
    stepped = take_step(run_parts(entry, inputs, known, parts, profile), given, profile);
    if (!stepped) return;
    stepped->result.chunks += parts.result.chunks;
    stepped->planned_peak_bytes = std::max(stepped->planned_peak_bytes, parts.planned_peak_bytes);
    stepped->restarts += parts.restarts;
  };
  while (!stepped) {
    if (!coordinator_) {
      run({});
    } else if (const auto restarts = coordinator_->step(entry, inputs, random_state(), run);
               stepped) {
      stepped->restarts = restarts;
    }
  }
  return std::move(*stepped);
}

std::optional<Engine::Stepped> Engine::take_step(Request request,
                                                 const NamedTensors& output_gradients,
                                                 Profile* profile) {
  const Entry& entry = *request.entry;
  check_output_gradients(request, output_gradients);
  if (entry.differentiates()) check_gradients_can_be_added(weights_.trained());
  at::Tensor unscale;
  if (entry.scales_loss()) {
    request.loss_scale = loss_scale_.value_or(scale_search_.scale());
    unscale = at::scalar_tensor(1 / request.loss_scale, at::kFloat);
  }

  Stepped stepped;
  bool suits = true;
  const std::size_t events = profile == nullptr ? 0 : profile->events.size();
  stepped.restarts = attempt(request, nullptr, [&](auto& execution, bool /*resumed*/) {
    if (profile != nullptr) profile->events.resize(events);
    execution->run_forward(request, weights_, profile);
    execution->run_backward(output_gradients, profile);
    StepGradients gradients = execution->take_gradients(weights_, unscale);
    const NamedTensors updates = execution->tensors(Role::update);
    hand_over(budget_.state().pool(), gradients.inputs);
    drop_unreached(entry, output_gradients, gradients);
    stepped.result = execution->hand_over_results();
    stepped.result.input_gradients = gradients.inputs;
    stepped.planned_peak_bytes = execution->choice().peak_bytes;
    suits = !entry.scales_loss() || loss_scale_ ||
            scale_search_.accept(gradients.parameters, gradients.inputs, stepped.result.loss,
                                 coordinator_ ? &coordinator_->group() : nullptr);
    if (coordinator_) coordinator_->await_commit();
    if (!suits) return;

    commit(weights_, gradients.parameters, updates);
    advance_random_state(entry);
  });
  return suits ? std::optional(std::move(stepped)) : std::nullopt;
}

StepResult Engine::call(const NamedTensors& inputs, std::set<std::string> prepaid,
                        std::function<void()> poll, Exchange exchange) {
  const PlainModes modes;
  Request request = request_for(main_, inputs);
  request.prepaid = std::move(prepaid);
  request.poll = std::move(poll);
  request.exchange = std::move(exchange);
  for (const Buffer& buffer : plan_.main.buffers) {
    if (!is_weight(buffer.role)) continue;
    const at::Tensor& weight = inputs.at(buffer.name);
    check_type("weight", buffer, weight);
    if (!weight.is_cpu() || !is_plain(weight) || weight.sizes() != evaluate(buffer.shape, {}))
      fail("the weight '", buffer.name, "' is not a contiguous ", buffer.shape, " on the host");
    request.lent_weights[buffer.name] = weight;
  }
  StepResult result;
  attempt(request, nullptr, [&](auto& execution, bool /*resumed*/) {
    execution->run_forward(request, weights_, nullptr);
    result = execution->hand_over_results();
    if (!request.exchange) result.outputs.merge(execution->tensors(Role::gradient));
  });
  return result;
}

Engine::Forwarded Engine::forward(Entry& entry, const NamedTensors& inputs, bool keep) {
  if (coordinator_) fail("a plan for several ranks has no forward(). Call step()");
  const PlainModes modes;
  const auto lock = lock_effects(entry);
  Stepped parts;
  Request request = run_parts(entry, inputs, {}, parts);
  request.loss_scale = expected_loss_gradient_;

  Forwarded forwarded;
  attempt(request, nullptr, [&](auto& execution, bool /*resumed*/) {
    for (const BufferId id : entry.ids(Role::update)) {
      if (!execution->backward_uses(id)) continue;
      fail("the plan updates '", entry.buffer(id).name, "' in its backward entry");
    }
    execution->run_forward(request, weights_, nullptr);
    const NamedTensors updates = execution->tensors(Role::update);
    forwarded.result = execution->hand_over_results();
    forwarded.result.chunks += parts.result.chunks;
    if (keep) {
      forwarded.saved = std::make_shared<SavedForward>(shared_from_this(), request);
      watch_reads(*forwarded.saved, request, weights_, *execution, forwarded.result);
      // The commit leaves the state that this call read in the updates' memory.
      hand_over(budget_.state().pool(), updates);
      forwarded.saved->request().earlier_state = updates;
      for (const BufferId id : entry.ids(Role::state)) {
        const auto found = updates.find(entry.buffer(id).name);
        if (found != updates.end()) execution->replace(id, found->second);
      }
      forwarded.saved->keep(std::move(execution));
      budget_.state().offer(forwarded.saved);
    }
    commit(weights_, {}, updates);
    advance_random_state(entry);
  });
  return forwarded;
}

void Engine::check_unchanged(const SavedForward& saved) { saved.check_unchanged(); }

StepGradients Engine::backward(SavedForward& saved, const NamedTensors& inputs,
                               const at::Tensor& loss_gradient,
                               const NamedTensors& output_gradients) {
  const PlainModes modes;
  Request request = saved.request();
  request.inputs = inputs;
  request.key.threads = at::get_num_threads();
  const Entry& entry = *request.entry;
  const NamedTensors given = with_unused_flags(entry, output_gradients);
  check_output_gradients(request, given);
  const bool scaled = entry.scales_loss() && loss_gradient.defined();
  if (scaled) {
    const auto scale = loss_gradient.item<double>();
    if (scale != request.loss_scale) saved.evict();
    expected_loss_gradient_ = request.loss_scale = scale;
  }

  StepGradients gradients;
  attempt(request, &saved, [&](auto& execution, bool resumed) {
    if (!resumed) execution->run_forward(request, weights_, nullptr);
    execution->run_backward(given, nullptr);
    gradients = execution->take_gradients(weights_, scaled ? at::Tensor() : loss_gradient);
    hand_over(budget_.state().pool(), gradients.inputs);
  });
  drop_unreached(entry, given, gradients);
  return gradients;
}

}  // namespace koila
