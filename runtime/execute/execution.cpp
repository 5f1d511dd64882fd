#include "runtime/execute/execution.h"

#include <algorithm>
#include <utility>

#include "runtime/execute/binding.h"
#include "runtime/execute/profile.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/support/fail.h"

namespace koila {

at::Tensor narrowed(const at::Tensor& sums, at::ScalarType type) {
  if (sums.scalar_type() == type || sums.numel() == 0) return sums.to(type);
  const at::Tensor wide = sums.view(-1);
  const at::Tensor narrow = wide.view(type).narrow(0, 0, wide.numel());
  narrow.narrow(0, 0, 1).copy_(wide.narrow(0, 0, 1).clone());
  // Elements [n, 2n) land on the first n sums, which have been read.
  for (std::int64_t done = 1; done < wide.numel(); done *= 2) {
    const std::int64_t count = std::min(done, wide.numel() - done);
    narrow.narrow(0, done, count).copy_(wide.narrow(0, done, count));
  }
  return narrow.view(sums.sizes());
}

Execution::Execution(const Request& request, const Choice& choice, Pool& pool,
                     std::shared_ptr<Account> account)
    : entry_(request.entry),
      executable_(&entry_->executable(choice.schedule)),
      choice_(choice),
      folders_(request.folders),
      poll_(request.poll),
      exchange_(request.exchange),
      pool_(&pool),
      account_(std::move(account)),
      frame_(entry_->program(), entry_->program().schedules.at(choice.schedule),
             entry_->schedule_cache().bindings(request.key), pool) {
  // The next layer's weights do not exist yet.
  if (exchange_)
    std::ranges::replace(choice_.staging, SweepStaging::overlapped, SweepStaging::whole);
}

void Execution::give(BufferId id, const at::Tensor& tensor, bool prepaid) {
  if (is_spilled(entry_->buffer(id), choice_.streaming)) {
    frame_.alias(id, tensor, tensor.is_cpu());
  } else if (tensor.device() == pool_->device() && is_plain(tensor)) {
    const auto bytes = static_cast<std::int64_t>(tensor.nbytes());
    if (!prepaid) aliased_.emplace_back(account_, charged_bytes(bytes, tensor.is_cuda()));
    frame_.alias(id, tensor);
  } else {
    frame_.allocate(id);
    frame_.tensor(id).copy_(tensor);
  }
}

void Execution::run(void (Executable::*part)(RunState&) const, Profile* profile) {
  SpillManager spill_manager(frame_, *pool_, folders_, choice_.streaming);
  RunState run{frame_,  spill_manager, choice_.chunks,  *pool_,   account_->ledger(),
               profile, poll_,         choice_.staging, exchange_};
  (executable_->*part)(run);
  spill_manager.finish();
  pool_->synchronize();
  chunks_ += run.iterations;
}

void Execution::run_forward(const Request& request, const Weights& weights, Profile* profile) {
  if (profile != nullptr) {
    profile->setting.emplace(entry_->schedule_cache().setting(request.key));
    profile->choice = choice_;
  }
  const std::vector<Buffer>& buffers = entry_->program().buffers;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const auto id = static_cast<BufferId>(i);
    const Buffer& buffer = buffers[i];
    if (buffer.role == Role::input) {
      give(id, request.inputs.at(buffer.name), request.prepaid.contains(buffer.name));
    } else if (buffer.role == Role::carried) {
      const at::Tensor& tensor = request.carried.at(buffer.name);
      if (tensor.scalar_type() != scalar_type_of(buffer.dtype) ||
          std::cmp_not_equal(tensor.nbytes(), frame_.bytes(id))) {
        fail("with these inputs, ", buffer.name, " is ", type_text(tensor.scalar_type()), " ",
             tensor.sizes(), ", which cannot take the shape ",
             shape_text(evaluate(buffer.shape, frame_.bindings())));
      }
      frame_.alias(id, tensor);
    } else if (buffer.role == Role::seed && is_floating(buffer.dtype)) {
      frame_.allocate(id);
      frame_.tensor(id).fill_(request.loss_scale);
    } else if (buffer.role == Role::seed) {
      frame_.allocate(id);
      frame_.tensor(id)[0].fill_(static_cast<std::int64_t>(request.random.seed));
      frame_.tensor(id)[1].fill_(request.random.step);
    } else if (buffer.role == Role::state && request.earlier_state.contains(buffer.name)) {
      frame_.alias(id, request.earlier_state.at(buffer.name));
    } else if (is_weight(buffer.role)) {
      const auto lent = request.lent_weights.find(buffer.name);
      frame_.alias(id, lent == request.lent_weights.end() ? weights.checked(buffer) : lent->second,
                   buffer.spilled);
    }
  }
  run(&Executable::run_forward, profile);
}

void Execution::run_backward(const NamedTensors& output_gradients, Profile* profile) {
  for (const BufferId id : entry_->ids(Role::output_gradient)) {
    const auto found = output_gradients.find(entry_->buffer(id).name);
    if (found != output_gradients.end() && found->second.defined()) {
      give(id, found->second);
    } else {
      frame_.allocate(id);
      frame_.tensor(id).zero_();
    }
  }
  run(&Executable::run_backward, profile);
}

NamedTensors Execution::tensors(Role role) const {
  NamedTensors tensors;
  for (const BufferId id : entry_->ids(role)) tensors[entry_->buffer(id).name] = frame_.tensor(id);
  return tensors;
}

StepGradients Execution::take_gradients(const Weights& weights, const at::Tensor& scale) {
  StepGradients gradients{tensors(Role::gradient), tensors(Role::input_gradient)};
  if (scale.defined()) {
    for (const auto& [name, gradient] : gradients.inputs) gradient.mul_(scale);
  }
  for (auto& [name, gradient] : gradients.parameters) {
    if (scale.defined()) gradient.mul_(gradient.is_cpu() ? scale.cpu() : scale);
    gradient = narrowed(gradient, weights.trained().at(name).scalar_type());
    HostBytes(gradient.storage()).evict();
  }
  return gradients;
}

StepResult Execution::hand_over_results() {
  StepResult result{.outputs = tensors(Role::output), .chunks = chunks_};
  const NamedTensors losses = tensors(Role::loss);
  if (!losses.empty()) result.loss = losses.begin()->second;
  hand_over(*pool_, result.outputs);
  hand_over(*pool_, losses);
  return result;
}

bool is_plain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_neg() && !tensor._is_zerotensor();
}

void hand_over(Pool& pool, const NamedTensors& tensors) {
  for (const auto& [name, tensor] : tensors) pool.hand_over(tensor.storage().data());
}

}  // namespace koila
