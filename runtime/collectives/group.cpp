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
std::vector<Group::Vote> Group::exchange_votes(const Vote& own) {
  constexpr std::int64_t kFields = sizeof(Vote) / sizeof(std::int64_t);
  std::vector<Vote> votes(size());
  votes[rank()] = own;
  sum(at::from_blob(votes.data(), {size() * kFields}, at::kLong));
  return votes;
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

/// A vote that says "stop" has the length of its reason as its number.
std::optional<Group::Abort> Group::gather_errors(const std::vector<Vote>& votes,
                                                 std::string_view own) {
  const auto worst = std::ranges::max_element(votes, {}, &Vote::decision);
  const auto decision = static_cast<Decision>(worst->decision);
  const auto who = worst - votes.begin();
  if (decision == Decision::go_on) return std::nullopt;
  if (decision == Decision::retry) return Abort{true, concat("rank ", who, " starts again")};
  std::vector<std::int64_t> lengths(size());
  lengths[who] = worst->number;
  return Abort{false, concat("rank ", who, ": ", texts(lengths, who == rank() ? own : "")[who])};
}

std::vector<std::int64_t> Group::meet(std::string_view topic, std::int64_t detail,
                                      std::int64_t number) {
  const Vote own{.topic = digest(topic), .detail = detail, .number = number};
  const std::vector<Vote> votes = exchange_votes(own);
  abort_ = gather_errors(votes, "");
  std::vector<std::int64_t> numbers;
  for (const Vote& other : votes) {
    if (!abort_ && (other.topic != own.topic || other.detail != own.detail)) {
      abort_ = {false, concat("rank ", rank(), " has come to ", topic, ", and rank ",
                              numbers.size(), " to something else. All ranks must make the same ",
                              "calls in the same order")};
    }
    numbers.push_back(other.number);
  }
  if (abort_) fail(abort_->message);
  return numbers;
}

std::int64_t Group::transact(const std::function<void()>& work,
                             const std::function<bool(const std::exception&)>& can_retry) {
  // Goes to the meeting that the others reach next.
  const auto object = [&](Decision decision, const std::string& reason) {
    const Vote own{.decision = static_cast<std::int64_t>(decision), .number = std::ssize(reason)};
    const Abort aborted = gather_errors(exchange_votes(own), reason).value();
    if (decision == Decision::retry && !aborted.retry) fail(aborted.message);
  };
  const auto stop = [&](const std::exception& error) {
    try {
      object(Decision::stop, message_of(error));
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this rank's own error says more
    }
  };
  for (std::int64_t restarts = 0;; ++restarts) {
    abort_.reset();
    try {
      work();
      return restarts;
    } catch (const std::exception& error) {
      // What a meeting threw may have been wrapped since, in the name of a kernel.
      if (const auto aborted = std::exchange(abort_, std::nullopt)) {
        if (aborted->retry) continue;
        fail(aborted->message);
      }
      if (!broken_.empty()) fail(broken_);
      try {
        if (!can_retry || !can_retry(error)) throw;
      } catch (const std::exception& last) {
        stop(last);
        throw;
      }
    }
    object(Decision::retry, "");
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
