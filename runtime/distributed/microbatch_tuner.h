#pragma once

#include <deque>
#include <vector>

#include "runtime/collectives/group.h"
#include "runtime/execute/schedule_cache.h"

namespace koila {

/// Chooses for one stage of a pipeline. All stages must take the same schedule and micro-batch,
/// each in its own budget, and the slowest sets the pace.
class MicrobatchTuner {
 public:
  struct Microbatching {
    std::size_t schedule = 0;
    std::int64_t micro_batch = 1;
  };

  MicrobatchTuner(const Plan& plan, const Program& program, ScheduleCache& schedule_cache)
      : plan_(&plan), program_(&program), schedule_cache_(&schedule_cache) {}

  /// The fastest that fits every stage. Throws BudgetError on all of them if nothing does.
  Microbatching agree(Group& group, const ScheduleCache::Key& key, std::int64_t room,
                      std::int64_t limit);
  /// This stage's choice for it. None if the room has shrunk since.
  std::optional<Fitting> fit(const ScheduleCache::Key& key, const Microbatching& microbatching,
                             std::int64_t room);
  /// As ScheduleCache::retreat.
  void retreat(const ScheduleCache::Key& key, const Fitting& failed);

 private:
  /// What is known of one batch shape.
  struct Record {
    ScheduleCache::Key key;
    std::int64_t ceiling = INT64_MAX;  // since an allocation failed
    std::int64_t room = -1;
    std::vector<double> seconds;  // in that room, by candidate; infinite where it does not fit
  };

  Record& record_of(const ScheduleCache::Key& key);
  [[nodiscard]] std::vector<Microbatching> candidates(const ScheduleCache::Key& key) const;
  [[nodiscard]] Setting setting(const ScheduleCache::Key& key, const Program& program) const;
  [[noreturn]] void refuse(Group& group, const ScheduleCache::Key& key, std::int64_t room,
                           std::int64_t limit);

  const Plan* plan_;
  const Program* program_;
  ScheduleCache* schedule_cache_;
  std::deque<Record> records_;
};

}  // namespace koila
