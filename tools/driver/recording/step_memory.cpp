#include "tools/driver/recording/step_memory.h"

#include <algorithm>

#include "runtime/execute/bound_call.h"
#include "runtime/io/checksum.h"
#include "runtime/memory/budget_state.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"

namespace koila {

StepMemory::StepMemory(std::string_view size, std::string_view device, std::int64_t resident_bytes)
    : budget_(size, device), resolved_(budget_.state().budget()), device_(device) {
  if (!resolved_.relative || resident_bytes == 0) return;
  resolved_.bytes += resident_bytes;
  resolved_.origin += concat(", and the weights' ", format_bytes(resident_bytes));
  budget_ = MemoryBudget(concat(resolved_.bytes), device);
}

Charge StepMemory::hold(std::int64_t bytes) const {
  BudgetState& state = budget_.state();
  return {state.open_account(), std::clamp<std::int64_t>(bytes, 0, state.ledger().room())};
}

bool StepMemory::run(const std::function<std::vector<at::Tensor>()>& work,
                     std::int64_t held_bytes) const {
  const Charge held = hold(held_bytes);
  Pool& pool = budget_.state().pool();
  try {
    const auto scope = pool.enter(budget_.state().open_account());
    const std::vector<at::Tensor> results = work();
    pool.synchronize();
    for (const at::Tensor& result : results) pool.hand_over(result.storage().data());
    return true;
  } catch (const std::exception& error) {
    if (!is_out_of_memory(error)) throw;
    return false;
  }
}

std::string checksum_of_tensor(const at::Tensor& tensor) {
  Checksum checksum;
  checksum.add({static_cast<const std::byte*>(tensor.const_data_ptr()), tensor.nbytes()});
  return checksum.text();
}

}  // namespace koila
