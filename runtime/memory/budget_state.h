#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>

#include "runtime/memory/ledger.h"
#include "runtime/memory/pool.h"
#include "runtime/support/budget.h"

namespace koila {

/// Memory that can be dropped and recomputed: what a forward call keeps for its backward.
class Evictable {
 public:
  Evictable() = default;
  Evictable(const Evictable&) = delete;
  Evictable& operator=(const Evictable&) = delete;
  virtual ~Evictable() = default;
  virtual void evict() = 0;
};

/// What a call asks of a budget: that this account may hold so much in all.
struct Claim {
  std::shared_ptr<Account> account;
  std::int64_t bytes = 0;
};

/// Ends an account's lease.
struct EndLease {
  std::shared_ptr<Account> owner;
  void operator()(Account* account) const { account->end_lease(); }
};
using Lease = std::unique_ptr<Account, EndLease>;

/// What stands behind a MemoryBudget: the count, the memory, and the queue for both.
class BudgetState {
 public:
  BudgetState(std::string_view size, std::string_view device);

  [[nodiscard]] const Budget& budget() const { return budget_; }
  [[nodiscard]] Ledger& ledger() const { return *ledger_; }
  [[nodiscard]] Pool& pool() const { return *pool_; }
  [[nodiscard]] std::shared_ptr<Account> open_account() const;

  /// Waits for a turn, and then for the claim. `claim` looks at the ledger's room, and throws
  /// BudgetError if that is too little. It is then asked again after each eviction.
  Lease admit(const std::function<Claim()>& claim);

  /// Call this before the lease ends under which the memory was taken.
  void offer(const std::shared_ptr<Evictable>& memory);

 private:
  bool evict_oldest();

  std::unique_ptr<Pool> pool_;
  Budget budget_;
  std::shared_ptr<Ledger> ledger_;
  std::mutex mutex_;
  std::deque<std::weak_ptr<Evictable>> evictable_;
};

}  // namespace koila
