#pragma once

#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/collectives/transport.h"

namespace koila {

/// Without LibTorch's backtrace.
std::string message_of(const std::exception& error);

/// The processes of one job.
///
/// Data moves only after a meeting, for which every rank sends the same few numbers whatever comes
/// next. So a rank that has failed, or must start again, can go to the meeting that the others
/// reach next and tell them. One thread at a time may use a group.
class Group {
 public:
  /// Among the processes of one machine.
  struct LocalRank {
    int rank = 0;
    int size = 1;
  };

  /// With no transport, a process that works alone.
  explicit Group(std::unique_ptr<Transport> transport = nullptr,
                 std::optional<LocalRank> local_rank = std::nullopt);

  [[nodiscard]] int rank() const { return transport_ ? transport_->rank() : 0; }
  [[nodiscard]] int size() const { return transport_ ? transport_->size() : 1; }
  [[nodiscard]] const std::optional<LocalRank>& local_rank() const { return local_rank_; }
  /// What this rank has sent so far, meetings included, if sums go round a ring.
  [[nodiscard]] std::int64_t sent_bytes() const { return sent_bytes_; }

  /// Returns every rank's number. Throws Error on all ranks if one objects, or if they have come
  /// for different things: `topic` and `detail` must be the same on all.
  std::vector<std::int64_t> meet(std::string_view topic, std::int64_t detail = 0,
                                 std::int64_t number = 0);

  /// Runs `work` on every rank, which must end with a meeting and cannot fail after it. If it
  /// throws on one rank, it throws on all. But where `can_retry` is true of every error, all ranks
  /// run it again. Returns how often they did.
  std::int64_t transact(const std::function<void()>& work,
                        const std::function<bool(const std::exception&)>& can_retry = {});

  /// These follow a meeting, with nothing that can fail in between. See Transport.
  void sum(const at::Tensor& tensor);
  void broadcast(const std::vector<Message>& messages);
  void exchange(const std::vector<Message>& messages);

  /// A meeting, and then every rank's text or numbers.
  std::vector<std::string> gather(std::string_view topic, std::string_view text);
  template <class Number>
  std::vector<std::vector<Number>> gather(std::string_view topic, const std::vector<Number>& own) {
    std::vector<std::vector<Number>> all;
    const auto* bytes = reinterpret_cast<const char*>(own.data());
    for (const std::string& text : gather(topic, {bytes, own.size() * sizeof(Number)})) {
      std::vector<Number>& numbers = all.emplace_back(text.size() / sizeof(Number));
      if (!numbers.empty()) std::memcpy(numbers.data(), text.data(), text.size());
    }
    return all;
  }
  /// A meeting, and then the sum of every rank's number, with the same bits on all.
  double total(std::string_view topic, double number);

 private:
  enum class Decision : std::uint8_t { go_on, retry, stop };
  struct Vote {
    std::int64_t decision = 0;
    std::int64_t topic = 0;
    std::int64_t detail = 0;
    std::int64_t number = 0;
  };
  /// Why a meeting did not go on. Every rank knows.
  struct Abort {
    bool retry = false;
    std::string message;
  };

  std::vector<Vote> exchange_votes(const Vote& own);
  std::optional<Abort> gather_errors(const std::vector<Vote>& votes, std::string_view own);
  std::vector<std::string> texts(const std::vector<std::int64_t>& lengths, std::string_view own);
  void use_transport(const std::function<void()>& call);

  std::unique_ptr<Transport> transport_;
  std::optional<LocalRank> local_rank_;
  std::optional<Abort> abort_;
  std::string broken_;  // why the transport failed, after which nothing is sent
  std::int64_t sent_bytes_ = 0;
};

}  // namespace koila
