#include "runtime/distributed/microbatch_tuner.h"

#include <algorithm>
#include <cmath>

#include "runtime/cost/pipeline_loop.h"
#include "runtime/plan/ranks.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::size_t kRemembered = 512;

}  // namespace

Setting MicrobatchTuner::setting(const ScheduleCache::Key& key, const Program& program) const {
  Machine machine = this_machine(plan_->device != "cpu");
  machine.threads = key.threads;
  return {*plan_, program, key.sizes, machine};
}

MicrobatchTuner::Record& MicrobatchTuner::record_of(const ScheduleCache::Key& key) {
  const auto found = std::ranges::find(records_, key, &Record::key);
  if (found != records_.end()) return *found;
  if (records_.size() == kRemembered) records_.pop_back();
  return records_.emplace_front(Record{key});
}

std::vector<MicrobatchTuner::Microbatching> MicrobatchTuner::candidates(
    const ScheduleCache::Key& key) const {
  std::vector<Microbatching> all;
  for (std::size_t s = 0; s < program_->schedules.size(); ++s) {
    for (const std::int64_t size : micro_batches(program_->schedules[s], key.sizes)) {
      all.push_back({s, size});
    }
  }
  return all;
}

std::optional<Fitting> MicrobatchTuner::fit(const ScheduleCache::Key& key,
                                            const Microbatching& microbatching, std::int64_t room) {
  ScheduleCache::Key tuned = key;
  tuned.sizes.set(micro_batch_symbol(), microbatching.micro_batch);
  return schedule_cache_->refit(tuned, {.schedule = microbatching.schedule},
                                std::min(room, record_of(key).ceiling));
}

MicrobatchTuner::Microbatching MicrobatchTuner::agree(Group& group, const ScheduleCache::Key& key,
                                                      std::int64_t room, std::int64_t limit) {
  const std::vector<Microbatching> all = candidates(key);
  Record& record = record_of(key);
  if (record.room != room) {
    record.seconds.clear();
    for (const Microbatching& microbatching : all) {
      const bool hopeless = microbatching.micro_batch > 1 && std::isinf(record.seconds.back());
      const auto fitting = hopeless ? std::nullopt : fit(key, microbatching, room);
      record.seconds.push_back(fitting ? fitting->choice.seconds : HUGE_VAL);
    }
    record.room = room;
  }
  std::vector<double> slowest(all.size());
  for (const std::vector<double>& stage : group.gather("set the pace", record.seconds)) {
    for (std::size_t i = 0; i < all.size(); ++i) slowest[i] = std::max(slowest[i], stage.at(i));
  }
  const auto best = std::ranges::min_element(slowest);
  if (std::isinf(*best)) refuse(group, key, room, limit);
  return all[best - slowest.begin()];
}

/// Names the stage that lacks most, in the schedule in which that is least.
void MicrobatchTuner::refuse(Group& group, const ScheduleCache::Key& key, std::int64_t room,
                             std::int64_t limit) {
  const auto with_only = [&](std::size_t s) {
    return Program{program_->buffers, program_->guards, {program_->schedules[s]}};
  };
  std::vector<std::int64_t> lacks;
  for (std::size_t s = 0; s < program_->schedules.size(); ++s) {
    const Program one = with_only(s);
    const Fitting any = schedule_cache_->refit(key, {.schedule = s}, INT64_MAX / 2).value();
    const std::int64_t held = any.choice.peak_bytes - any.bytes;
    lacks.push_back(leanest(setting(key, one)).peak_bytes - held -
                    std::min(room, record_of(key).ceiling));
  }
  const auto all = group.gather("explain a refusal", lacks);
  const auto neediest = [&](std::size_t s) {
    return std::ranges::max_element(all, {}, [&](const auto& stage) { return stage[s]; });
  };
  std::size_t best = 0;
  for (std::size_t s = 1; s < lacks.size(); ++s) {
    if ((*neediest(s))[s] < (*neediest(best))[best]) best = s;
  }
  const auto stage = neediest(best) - all.begin();
  const std::int64_t required = limit + lacks[best];
  const Program one = with_only(best);
  const std::string own =
      concat(format_bytes(limit), " is too little for stage ", group.rank(), " of ", plan_->model,
             " with this batch: the least that works is ", format_bytes(required), ".\n",
             describe_peak(setting(key, one), leanest(setting(key, one))), "Try a budget of ",
             budget_flag_for(std::max<std::int64_t>(required, 1)), ".");
  throw BudgetError(group.gather("explain a refusal", own)[stage], required);
}

void MicrobatchTuner::retreat(const ScheduleCache::Key& key, const Fitting& failed) {
  const Choice floor = leanest(setting(key, *program_));
  if (failed.choice.peak_bytes <= floor.peak_bytes) schedule_cache_->retreat(key, failed.choice);
  Record& record = record_of(key);
  record.ceiling = failed.bytes - ((failed.choice.peak_bytes - floor.peak_bytes + 1) / 2);
  record.room = -1;
}

}  // namespace koila
