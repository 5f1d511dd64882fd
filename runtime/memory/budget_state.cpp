#include "runtime/memory/budget_state.h"

#include <c10/util/Exception.h>

#include <optional>
#include <string>
#include <utility>

#include "koila/budget.h"
#include "runtime/kernels/cuda_library.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

std::optional<c10::Device> parse_device(std::string_view name) {
  try {
    return c10::Device(std::string(name));
  } catch (const c10::Error&) {
    return std::nullopt;
  }
}

std::unique_ptr<Pool> make_pool(std::string_view name) {
  const std::optional<c10::Device> device = parse_device(name);
  if (device && device->is_cpu()) {
    return make_host_pool();
  }
  if (!device || !device->is_cuda()) {
    fail("'", name, "' is not a device: use cpu, cuda or cuda:N");
  }
  return KOILA_CUDA_IMPORT(make_cuda_pool)(device->index());
}

}  // namespace

BudgetState::BudgetState(std::string_view size, std::string_view device)
    : pool_(make_pool(device)),
      budget_(resolve_budget(size, [this] { return pool_->free_memory(); })),
      ledger_(std::make_shared<Ledger>(budget_.bytes)) {}

std::shared_ptr<Account> BudgetState::open_account() const {
  return std::make_shared<Account>(ledger_);
}

Lease BudgetState::admit(const std::function<Claim()>& claim) {
  const Ledger::Turn turn(*ledger_);
  while (true) {
    try {
      // This fails only if a call that was running has left more behind, so there is less room.
      if (const Claim asked = claim(); asked.account->begin_lease(asked.bytes)) {
        return {asked.account.get(), EndLease{asked.account}};
      }
    } catch (const BudgetError&) {
      if (!evict_oldest()) {
        throw;
      }
    }
  }
}

void BudgetState::offer(const std::shared_ptr<Evictable>& memory) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(evictable_, [](const auto& entry) { return entry.expired(); });
  evictable_.push_back(memory);
}

bool BudgetState::evict_oldest() {
  std::unique_lock lock(mutex_);
  if (evictable_.empty()) {
    return false;
  }
  const std::shared_ptr<Evictable> oldest = evictable_.front().lock();
  evictable_.pop_front();
  lock.unlock();
  if (oldest) {
    oldest->evict();
  }
  return true;
}

MemoryBudget::MemoryBudget(std::string_view size, std::string_view device)
    : state_(std::make_shared<BudgetState>(size, device)) {}

std::int64_t MemoryBudget::bytes() const { return state_->budget().bytes; }
std::string MemoryBudget::origin() const { return state_->budget().origin; }
std::int64_t MemoryBudget::held_bytes() const { return state_->ledger().held(); }
std::int64_t MemoryBudget::peak_bytes() const { return state_->ledger().peak(); }
void MemoryBudget::trim() const { state_->pool().trim(); }

}  // namespace koila
