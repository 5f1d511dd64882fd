#pragma once

// Who holds how much of a budget. It counts bytes and owns none, so every device shares it.

#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "runtime/support/out_of_memory.h"

namespace koila {

class Ledger {
 public:
  explicit Ledger(std::int64_t limit) : limit_(limit) {}

  [[nodiscard]] std::int64_t limit() const { return limit_; }
  [[nodiscard]] std::int64_t held() const;
  [[nodiscard]] std::int64_t peak() const;
  /// The most that was held since this was last asked.
  std::int64_t take_recent_peak();
  /// What a call could have once the running ones have ended.
  [[nodiscard]] std::int64_t room() const;

  /// Refuses the n-th charge from now, once, as a device would that another process has filled.
  /// Returns whether an earlier refusal was still to come. 0 refuses none.
  bool refuse_charge(std::int64_t n);

  /// The right to ask for a lease. Turns come in order, so small calls cannot starve a large one.
  class Turn {
   public:
    explicit Turn(Ledger& ledger);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Ledger* ledger_;
  };

 private:
  friend class Account;

  std::int64_t limit_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::int64_t held_ = 0;
  std::int64_t promised_ = 0;  // held, and the unused parts of leases
  std::int64_t resting_ = 0;   // held by accounts that have no lease
  std::int64_t leases_ = 0;
  std::int64_t peak_ = 0;
  std::int64_t recent_peak_ = 0;
  std::int64_t until_refusal_ = 0;
  std::uint64_t next_turn_ = 0;
  std::uint64_t current_turn_ = 0;
};

/// The bytes of one call, or of one runner's weights. While a call runs its account has a lease,
/// which no other account can take from it.
class Account {
 public:
  explicit Account(std::shared_ptr<Ledger> ledger) : ledger_(std::move(ledger)) {}
  Account(const Account&) = delete;
  Account& operator=(const Account&) = delete;
  ~Account();

  [[nodiscard]] Ledger& ledger() const { return *ledger_; }
  [[nodiscard]] std::int64_t held() const;

  /// Beyond the lease it takes what nobody was promised. Throws OutOfMemory, also if fewer than
  /// `spare` bytes would be left.
  void charge(std::int64_t bytes, std::int64_t spare = 0);
  void refund(std::int64_t bytes);

  /// Waits until this account can hold `bytes` in all. False if it cannot, with no call running.
  [[nodiscard]] bool begin_lease(std::int64_t bytes);
  void end_lease();

 private:
  [[nodiscard]] std::int64_t promised() const;
  void become(std::int64_t held, std::optional<std::int64_t> lease);

  std::shared_ptr<Ledger> ledger_;
  std::int64_t held_ = 0;
  std::optional<std::int64_t> lease_;
};

/// Bytes on an account, for as long as this lives.
class Charge {
 public:
  Charge() = default;
  Charge(std::shared_ptr<Account> account, std::int64_t bytes, std::int64_t spare = 0);
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  Charge(Charge&& other) noexcept = default;
  Charge& operator=(Charge&& other) noexcept;
  ~Charge();

 private:
  std::shared_ptr<Account> account_;
  std::int64_t bytes_ = 0;
};

}  // namespace koila
