#include "runtime/collectives/group.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "runtime/support/digest.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

std::int64_t bytes_in(const at::Tensor& tensor) {
  return static_cast<std::int64_t>(tensor.nbytes());
}

}  // namespace

std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch == nullptr ? error.what() : from_torch->what_without_backtrace();
}

Group::Group(std::unique_ptr<Transport> transport, std::optional<LocalRank> local_rank)
    : transport_(std::move(transport)), local_rank_(local_rank) {}

void Group::use_transport(const std::function<void()>& call) {
  if (size() == 1) return;
  if (broken_.empty()) {
    try {
      call();
      return;
    } catch (const std::exception& error) {
      broken_ = concat("rank ", rank(), " lost touch with another rank, which has died or did not ",
                       "answer in time: ", message_of(error));
    }
  }
  fail(broken_);
}

void Group::sum(const at::Tensor& tensor) {
  if (tensor.numel() > 0) use_transport([&] { transport_->sum(tensor); });
  sent_bytes_ += 2 * bytes_in(tensor) * (size() - 1) / size();
}

void Group::broadcast(const std::vector<Message>& messages) {
  use_transport([&] { transport_->broadcast(messages); });
  for (const Message& message : messages) {
    if (message.from == rank()) sent_bytes_ += bytes_in(message.tensor) * (size() - 1);
  }
}

void Group::exchange(const std::vector<Message>& messages) {
  use_transport([&] { transport_->exchange(messages); });
  for (const Message& message : messages) {
    if (message.from == rank()) sent_bytes_ += bytes_in(message.tensor);
  }
}

// Ballots and texts lie outside the budget, so a rank that has run out of memory can say so.
std::vector<Group::Ballot> Group::vote(const Ballot& own) {
  constexpr std::int64_t kFields = sizeof(Ballot) / sizeof(std::int64_t);
  std::vector<Ballot> ballots(size());
  ballots[rank()] = own;
  sum(at::from_blob(ballots.data(), {size() * kFields}, at::kLong));
  return ballots;
}

std::vector<std::string> Group::texts(const std::vector<std::int64_t>& lengths,
                                      std::string_view own) {
  std::vector<std::int64_t> starts{0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(starts));
  std::string joined(starts.back(), '\0');
  joined.replace(starts[rank()], own.size(), own);
  sum(at::from_blob(joined.data(), {starts.back()}, at::kByte));
  std::vector<std::string> all(size());
  for (int r = 0; r < size(); ++r) all[r] = joined.substr(starts[r], lengths[r]);
  return all;
}

/// A ballot that says "stop" has the length of its reason as its number.
std::optional<Group::Verdict> Group::hear_objections(const std::vector<Ballot>& ballots,
                                                     std::string_view own) {
  const auto worst = std::ranges::max_element(ballots, {}, &Ballot::stance);
  const auto stance = static_cast<Stance>(worst->stance);
  const auto who = worst - ballots.begin();
  if (stance == Stance::go_on) return std::nullopt;
  if (stance == Stance::retry) return Verdict{true, concat("rank ", who, " starts again")};
  std::vector<std::int64_t> lengths(size());
  lengths[who] = worst->number;
  return Verdict{false, concat("rank ", who, ": ", texts(lengths, who == rank() ? own : "")[who])};
}

std::vector<std::int64_t> Group::meet(std::string_view topic, std::int64_t detail,
                                      std::int64_t number) {
  const Ballot own{.topic = digest(topic), .detail = detail, .number = number};
  const std::vector<Ballot> ballots = vote(own);
  verdict_ = hear_objections(ballots, "");
  std::vector<std::int64_t> numbers;
  for (const Ballot& other : ballots) {
    if (!verdict_ && (other.topic != own.topic || other.detail != own.detail)) {
      verdict_ = {false, concat("rank ", rank(), " has come to ", topic, ", and rank ",
                                numbers.size(), " to something else. All ranks must make the same ",
                                "calls in the same order")};
    }
    numbers.push_back(other.number);
  }
  if (verdict_) fail(verdict_->message);
  return numbers;
}

std::int64_t Group::transact(const std::function<void()>& work,
                             const std::function<bool(const std::exception&)>& can_retry) {
  // Goes to the meeting that the others reach next.
  const auto object = [&](Stance stance, const std::string& reason) {
    const Ballot own{.stance = static_cast<std::int64_t>(stance), .number = std::ssize(reason)};
    const Verdict verdict = hear_objections(vote(own), reason).value();
    if (stance == Stance::retry && !verdict.retry) fail(verdict.message);
  };
  const auto stop = [&](const std::exception& error) {
    try {
      object(Stance::stop, message_of(error));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this rank's own error says more
    }
  };
  for (std::int64_t restarts = 0;; ++restarts) {
    verdict_.reset();
    try {
      work();
      return restarts;
    } catch (const std::exception& error) {
      // What a meeting threw may have been wrapped since, in the name of a kernel.
      if (const auto verdict = std::exchange(verdict_, std::nullopt)) {
        if (verdict->retry) continue;
        fail(verdict->message);
      }
      if (!broken_.empty()) fail(broken_);
      try {
        if (!can_retry || !can_retry(error)) throw;
      } catch (const std::exception& last) {
        stop(last);
        throw;
      }
    }
    object(Stance::retry, "");
  }
}

std::vector<std::string> Group::gather(std::string_view topic, std::string_view text) {
  return texts(meet(topic, 0, std::ssize(text)), text);
}

double Group::total(std::string_view topic, double number) {
  double all = 0;
  for (const std::int64_t bits : meet(topic, 0, std::bit_cast<std::int64_t>(number))) {
    all += std::bit_cast<double>(bits);
  }
  return all;
}

}  // namespace koila
