#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <optional>
#include <string_view>

#include "runtime/cost/simulate.h"

namespace koila {

/// A choice, and what a call needs for it on top of the runner's weights and reserves.
struct Fitting {
  Choice choice;
  std::int64_t bytes = 0;
};

/// Chooses schedules and chunks for one program, and remembers the answers for recent shapes.
/// `room` is what a call can have. Any thread may use it.
class ScheduleCache {
 public:
  /// `standing_bytes` is what the runner holds between calls.
  ScheduleCache(const Plan& plan, const Program& program, bool cuda, std::int64_t standing_bytes);

  /// What a choice depends on, besides the room.
  struct Key {
    Bindings sizes;
    int threads = 1;
    std::optional<Streaming> streaming;  // these two are as in a Setting
    bool host_inputs = false;
    bool operator==(const Key&) const = default;
  };

  [[nodiscard]] Setting setting(const Key& key) const;
  /// The sizes with the machine's symbols.
  [[nodiscard]] Bindings bindings(const Key& key) const;
  /// Throws BudgetError, in terms of the whole budget of `limit` bytes.
  Fitting choose(const Key& key, std::int64_t room, std::int64_t limit);
  /// New chunks for a schedule that has already begun.
  std::optional<Fitting> refit(Key key, const Choice& begun, std::int64_t room);
  /// After an allocation has failed, keeps later choices for these sizes below `failed`. Throws
  /// BudgetError if nothing is smaller, with the first line of `cause`.
  void retreat(const Key& key, const Choice& failed, std::string_view cause = {});
  /// The least budget in which the runner alone can run.
  [[nodiscard]] std::int64_t required_bytes(const Key& key) const;

 private:
  struct Answer {
    Key key;
    std::optional<std::size_t> schedule;
    std::int64_t budget = 0;
    Choice choice;
  };
  struct Ceiling {
    Key key;
    std::int64_t bytes = 0;
  };

  std::optional<Fitting> answer(const Key& key, std::optional<std::size_t> schedule,
                                std::int64_t room);

  const Plan* plan_;
  const Program* program_;
  Machine machine_;
  std::int64_t standing_bytes_;
  std::int64_t counted_bytes_;  // the part of a simulated peak that the runner already holds
  std::mutex mutex_;
  std::deque<Answer> answers_;
  std::deque<Ceiling> ceilings_;
};

}  // namespace koila
