#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "runtime/cost/simulate.h"

namespace koila {

/// Every call of one step, in order. It points into the plan, which must outlive it.
struct Profile {
  using Clock = std::chrono::steady_clock;

  struct Event {
    const Call* call = nullptr;
    Clock::time_point start;
    Clock::time_point end;
    std::int64_t flops = 0;
    std::int64_t own_bytes = 0;   // the buffers that it is the first to use, and its scratch
    std::int64_t live_bytes = 0;  // the most that the budget covered while it ran
  };

  std::vector<Event> events;
  /// What the step ran with.
  std::optional<Setting> setting;
  Choice choice;
  std::vector<std::pair<Setting, Choice>> parts;  // the same, for each that ran before it
};

/// Time and memory by operator, then the `rows` slowest nodes and the `rows` slowest calls. Beside
/// each time is what `rates` predict.
std::string profile_table(const Profile& profile, const CostModel& rates, std::size_t rows);

/// In the Trace Event format, which Perfetto opens.
std::string profile_trace(const Profile& profile);

}  // namespace koila
