#include "runtime/execute/weights.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>

#include "runtime/cost/simulate.h"
#include "runtime/execute/bound_call.h"
#include "runtime/execute/spill_manager.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

[[noreturn]] void refuse(const Plan& plan, BudgetState& budget, std::int64_t bytes,
                         std::int64_t room) {
  const Setting setting{plan, plan.main, hints_of(plan),
                        this_machine(budget.pool().device().is_cuda())};
  const Choice floor = leanest(setting);
  const std::int64_t limit = budget.ledger().limit();
  const std::int64_t required = std::max(floor.peak_bytes, bytes) + (limit - room);
  throw BudgetError(
      concat(format_bytes(limit), " is too little for ", plan.model,
             ", whose weights and reserves alone take ", format_bytes(bytes),
             room < limit ? concat(" beside other runners' ", format_bytes(limit - room)) : "",
             ". At the sizes that it was compiled for, the least that works is ",
             format_bytes(required), ".\n", describe_peak(setting, floor), "Try --budget ",
             budget_flag_for(required), "."),
      required);
}

at::Tensor load(const Buffer& buffer, const WeightSource& source, const Pool& pool) {
  at::Tensor host = at::empty(evaluate(buffer.shape, {}), scalar_type_of(buffer.dtype));
  source(buffer, host);
  if (pool.device().is_cpu()) return host;
  // What at::empty takes of a GPU must leave room for cuBLAS, which weights need not.
  const c10::DispatchKeySet keys(c10::TensorOptions(pool.device()).computeDispatchKey());
  const at::Tensor weight(at::detail::empty_generic(host.sizes(), &pool.allocator(), keys,
                                                    host.scalar_type(), std::nullopt));
  return weight.copy_(host);
}

at::Tensor load_spilled(const Plan& plan, const Buffer& buffer, const WeightSource& source,
                        Pool& pool) {
  const std::int64_t bytes = bytes_of(buffer).evaluate({});
  const at::Tensor weight = at::empty({0}, scalar_type_of(buffer.dtype));
  weight.set_(spilled_storage(spill_folder(plan), bytes, pool), 0, evaluate(buffer.shape, {}));
  source(buffer, weight);
  HostBytes(weight.storage()).evict();
  return weight;
}

}  // namespace

Weights::Weights(const Plan& plan, const WeightSource& source, BudgetState& budget,
                 std::int64_t reserved_bytes)
    : device_(budget.pool().device()), bytes_(reserved_bytes) {
  if (!source) return;
  declare(plan.main);
  if (plan.eval) declare(*plan.eval);

  const std::shared_ptr<Account> account = budget.open_account();
  const Lease lease = budget.admit([&] {
    const std::int64_t room = budget.ledger().room();
    if (bytes_ > room) refuse(plan, budget, bytes_, room);
    return Claim{account, bytes_};
  });
  try {
    reserved_ = Charge(account, reserved_bytes);
    const auto scope = budget.pool().enter(account);
    for (const auto& [name, buffer] : buffers_) {
      tensors_[name] = buffer->spilled ? load_spilled(plan, *buffer, source, budget.pool())
                                       : load(*buffer, source, budget.pool());
    }
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) throw;
    throw BudgetError(
        concat("the device has no room for the ", format_bytes(bytes_),
               " of weights and reserves of ", plan.model, ", although the budget has"),
        bytes_);
  }
  budget.pool().trim();  // what loading took is of no use to a step
  pair_results(plan.main);
}

void Weights::declare(const Program& program) {
  for (const Buffer& buffer : program.buffers) {
    if (!is_weight(buffer.role)) continue;
    const auto [known, added] = buffers_.try_emplace(buffer.name, &buffer);
    if (known->second->dtype != buffer.dtype || known->second->shape != buffer.shape ||
        known->second->spilled != buffer.spilled) {
      fail("the plan gives the weight '", buffer.name, "' two types");
    }
    const std::int64_t bytes = charged_bytes(bytes_of(buffer).evaluate({}), device_.is_cuda());
    if (bytes < 0 || (added && !buffer.spilled && __builtin_add_overflow(bytes_, bytes, &bytes_))) {
      fail("the plan gives the weight '", buffer.name, "' an impossible size");
    }
  }
}

void Weights::pair_results(const Program& program) {
  for (const Buffer& result : program.buffers) {
    const bool trains = result.role == Role::gradient;
    if (!trains && result.role != Role::update) continue;
    const auto found = buffers_.find(result.name);
    const Buffer* weight = found == buffers_.end() ? nullptr : found->second;
    if (weight == nullptr || weight->role != (trains ? Role::parameter : Role::state) ||
        weight->spilled != result.spilled || weight->shape != result.shape ||
        (trains && !is_floating(weight->dtype)) ||
        result.dtype != (trains ? accumulator_type(weight->dtype) : weight->dtype)) {
      fail("the plan's ", trains ? "gradient" : "update", " '", result.name, "' (", result.dtype,
           " ", result.shape, ") fits no ", trains ? "parameter" : "buffer");
    }
    const at::Tensor& tensor = tensors_.at(result.name);
    (trains ? trained_ : updated_)[result.name] = tensor.set_requires_grad(trains);
  }
}

const at::Tensor& Weights::checked(const Buffer& buffer) const {
  const at::Tensor& tensor = tensors_.at(buffer.name);
  const c10::Device device = buffer.spilled ? c10::kCPU : device_;
  if (tensor.scalar_type() != scalar_type_of(buffer.dtype) || tensor.device() != device ||
      tensor.sizes() != evaluate(buffer.shape, {}) || !tensor.is_contiguous()) {
    fail("the weight '", buffer.name, "' must stay a contiguous ", buffer.dtype, " ", buffer.shape,
         " on ", device, ", but is now ", type_text(tensor.scalar_type()), " ", tensor.sizes(),
         " with strides ", tensor.strides(), " on ", tensor.device());
  }
  return tensor;
}

NamedTensors Weights::with_role(Role role) const {
  NamedTensors tensors;
  for (const auto& [name, buffer] : buffers_) {
    if (buffer->role == role) tensors[name] = tensors_.at(name);
  }
  return tensors;
}

}  // namespace koila
