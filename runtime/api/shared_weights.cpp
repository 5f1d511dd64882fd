#include "runtime/api/shared_weights.h"

#include <c10/core/InferenceMode.h>

#include <set>
#include <utility>

#include "runtime/api/engine.h"
#include "runtime/cost/simulate.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"

namespace koila {

SharedWeights::SharedWeights(std::string_view size, std::string_view device,
                             std::int64_t resident_bytes)
    : budget_(size, device), resolved_(budget_.state().budget()) {
  if (!resolved_.relative || resident_bytes == 0) return;
  resolved_.bytes += resident_bytes;
  resolved_.origin += concat(", and the weights' ", format_bytes(resident_bytes));
  budget_ = MemoryBudget(concat(resolved_.bytes), device);
}

BorrowingRunner SharedWeights::make_runner(Plan plan, const NamedTensors& tensors,
                                           const WeightSource& rest) {
  const bool cuda = budget_.state().pool().device().is_cuda();
  NamedTensors borrowed;
  std::vector<Key> keys;
  std::vector<Key> trained;
  std::int64_t trained_bytes = 0;
  for (const Buffer& buffer : plan.main.buffers) {
    const auto found = tensors.find(buffer.name);
    if (found == tensors.end()) continue;
    const at::Tensor& tensor = found->second;
    const std::int64_t bytes = charged_bytes(static_cast<std::int64_t>(tensor.nbytes()), cuda);
    const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
    const Identity identity(base.unsafeGetTensorImpl(), tensor.storage_offset());
    if (is_weight(buffer.role)) {
      borrowed.insert(*found);
      keys.emplace_back(identity, bytes, 0);
    } else if (buffer.role == Role::gradient) {
      trained.emplace_back(identity, bytes, 0);
      trained_bytes += bytes;
    }
  }
  const std::int64_t state = optimizer_bytes({plan, plan.main, hints_of(plan), {.cuda = cuda}});
  for (std::int64_t copy = 1; trained_bytes > 0 && copy <= state / trained_bytes; ++copy) {
    for (const auto& [tensor, bytes, first] : trained) keys.emplace_back(tensor, bytes, copy);
  }

  std::vector<std::shared_ptr<Charge>> charges = charge(keys, plan);
  const c10::InferenceMode ordinary(false);
  const RunnerOptions options{.shared_budget = budget_, .optimizer = "none"};
  return {Runner(std::make_shared<Engine>(std::move(plan), rest, options, std::move(borrowed))),
          std::move(charges)};
}

std::vector<std::shared_ptr<Charge>> SharedWeights::charge(const std::vector<Key>& keys,
                                                           const Plan& plan) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(charges_, [](const auto& entry) { return entry.second.expired(); });
  std::vector<std::shared_ptr<Charge>> charges;
  std::set<Key> missing;
  std::int64_t bytes = 0;
  for (const Key& key : keys) {
    const auto found = charges_.find(key);
    if (auto shared = found == charges_.end() ? nullptr : found->second.lock()) {
      charges.push_back(std::move(shared));
    } else if (missing.insert(key).second) {
      bytes += std::get<1>(key);
    }
  }

  BudgetState& budget = budget_.state();
  const std::shared_ptr<Account> account = budget.open_account();
  const Lease lease = budget.admit([&] {
    const std::int64_t held = budget.ledger().limit() - budget.ledger().room();
    if (held + bytes <= budget.ledger().limit()) return Claim{account, bytes};
    throw BudgetError(concat(format_bytes(budget.ledger().limit()), " is too little for ",
                             plan.model, ", whose weights and optimiser's state alone take ",
                             format_bytes(bytes), " beside other runners' ", format_bytes(held)),
                      held + leanest({plan, plan.main, hints_of(plan),
                                      this_machine(budget.pool().device().is_cuda())})
                                 .peak_bytes);
  });
  for (const Key& key : missing) {
    charges_[key] = charges.emplace_back(std::make_shared<Charge>(account, std::get<1>(key)));
  }
  return charges;
}

}  // namespace koila
