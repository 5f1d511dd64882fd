#include "runtime/memory/ledger.h"

#include <algorithm>
#include <utility>

namespace koila {

std::int64_t Ledger::held() const {
  const std::scoped_lock lock(mutex_);
  return held_;
}

std::int64_t Ledger::peak() const {
  const std::scoped_lock lock(mutex_);
  return peak_;
}

std::int64_t Ledger::take_recent_peak() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(recent_peak_, held_);
}

std::int64_t Ledger::room() const {
  const std::scoped_lock lock(mutex_);
  return limit_ - resting_;
}

bool Ledger::refuse_charge(std::int64_t n) {
  const std::scoped_lock lock(mutex_);
  return std::exchange(until_refusal_, n) > 0;
}

Ledger::Turn::Turn(Ledger& ledger) : ledger_(&ledger) {
  std::unique_lock lock(ledger.mutex_);
  const std::uint64_t mine = ledger.next_turn_++;
  ledger.changed_.wait(lock, [&] { return ledger.current_turn_ == mine; });
}

Ledger::Turn::~Turn() {
  const std::scoped_lock lock(ledger_->mutex_);
  ++ledger_->current_turn_;
  ledger_->changed_.notify_all();
}

Account::~Account() {
  const std::scoped_lock lock(ledger_->mutex_);
  become(0, std::nullopt);
}

std::int64_t Account::held() const {
  const std::scoped_lock lock(ledger_->mutex_);
  return held_;
}

std::int64_t Account::promised() const { return std::max(held_, lease_.value_or(0)); }

void Account::become(std::int64_t held, std::optional<std::int64_t> lease) {
  Ledger& ledger = *ledger_;
  const auto count = [&](std::int64_t sign) {
    ledger.held_ += sign * held_;
    ledger.promised_ += sign * promised();
    ledger.resting_ += lease_ ? 0 : sign * held_;
    ledger.leases_ += lease_ ? sign : 0;
  };
  const bool was_running = lease_.has_value();
  count(-1);
  held_ = held;
  lease_ = lease;
  count(1);
  ledger.peak_ = std::max(ledger.peak_, ledger.held_);
  ledger.recent_peak_ = std::max(ledger.recent_peak_, ledger.held_);
  if (was_running && !lease_) {
    ledger.changed_.notify_all();
  }
}

void Account::charge(std::int64_t bytes, std::int64_t spare) {
  Ledger& ledger = *ledger_;
  const std::scoped_lock lock(ledger.mutex_);
  const bool refused = ledger.until_refusal_ == 1;
  if (ledger.until_refusal_ > 0) --ledger.until_refusal_;
  const std::int64_t others = ledger.promised_ - promised();
  if (refused || bytes > ledger.limit_ - others - held_ - spare) {
    throw OutOfMemory();
  }
  become(held_ + bytes, lease_);
}

void Account::refund(std::int64_t bytes) {
  const std::scoped_lock lock(ledger_->mutex_);
  become(held_ - bytes, lease_);
}

bool Account::begin_lease(std::int64_t bytes) {
  Ledger& ledger = *ledger_;
  std::unique_lock lock(ledger.mutex_);
  const auto fits = [&] { return bytes <= ledger.limit_ - (ledger.promised_ - promised()); };
  ledger.changed_.wait(lock, [&] { return fits() || ledger.leases_ == 0; });
  if (!fits()) {
    return false;
  }
  become(held_, bytes);
  return true;
}

void Account::end_lease() {
  const std::scoped_lock lock(ledger_->mutex_);
  become(held_, std::nullopt);
}

Charge::Charge(std::shared_ptr<Account> account, std::int64_t bytes, std::int64_t spare)
    : account_(std::move(account)), bytes_(bytes) {
  account_->charge(bytes, spare);
}

Charge& Charge::operator=(Charge&& other) noexcept {
  const Charge old(std::move(*this));
  account_ = std::move(other.account_);
  bytes_ = other.bytes_;
  return *this;
}

Charge::~Charge() {
  if (account_) {
    account_->refund(bytes_);
  }
}

}  // namespace koila
