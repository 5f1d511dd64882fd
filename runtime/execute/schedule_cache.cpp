#include "runtime/execute/schedule_cache.h"

#include <algorithm>
#include <string>
#include <utility>

#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// Enough for the lengths of a text corpus, and small enough that memory stops growing.
constexpr std::size_t kRemembered = 512;

template <class Entry>
void remember(std::deque<Entry>& entries, Entry entry) {
  entries.push_front(std::move(entry));
  if (entries.size() > kRemembered) {
    entries.pop_back();
  }
}

}  // namespace

ScheduleCache::ScheduleCache(const Plan& plan, const Program& program, bool cuda,
                             std::int64_t standing_bytes)
    : plan_(&plan),
      program_(&program),
      machine_(this_machine(cuda)),
      standing_bytes_(standing_bytes),
      counted_bytes_(optimizer_bytes(setting({.sizes = hints_of(plan)}))) {
  for (const Buffer& buffer : program.buffers) {
    if (is_weight(buffer.role) && !buffer.spilled) {
      counted_bytes_ += charged_bytes(bytes_of(buffer).evaluate({}), cuda);
    }
  }
}

Setting ScheduleCache::setting(const Key& key) const {
  Machine machine = machine_;
  machine.threads = key.threads;
  return {*plan_, *program_, key.sizes, machine, key.streaming, key.host_inputs};
}

Bindings ScheduleCache::bindings(const Key& key) const {
  Bindings all = key.sizes;
  koila::bind(all, setting(key).machine);
  return all;
}

std::optional<Fitting> ScheduleCache::answer(const Key& key, std::optional<std::size_t> schedule,
                                             std::int64_t room) {
  const std::scoped_lock lock(mutex_);
  std::int64_t budget = room + counted_bytes_;
  if (const auto found = std::ranges::find(ceilings_, key, &Ceiling::key);
      found != ceilings_.end()) {
    budget = std::min(budget, found->bytes);
  }
  // The fastest in a larger budget is the fastest in this one too, if it fits.
  auto known = std::ranges::find_if(answers_, [&](const Answer& answer) {
    return answer.choice.peak_bytes <= budget && budget <= answer.budget &&
           answer.schedule == schedule && answer.key == key;
  });
  if (known == answers_.end()) {
    const std::optional<Choice> choice =
        schedule ? fit(setting(key), *schedule, budget) : koila::choose(setting(key), budget);
    if (!choice) {
      return std::nullopt;
    }
    remember(answers_, {key, schedule, budget, *choice});
    known = answers_.begin();
  }
  return Fitting{known->choice, known->choice.peak_bytes - counted_bytes_};
}

Fitting ScheduleCache::choose(const Key& key, std::int64_t room, std::int64_t limit) {
  try {
    return answer(key, std::nullopt, room).value();
  } catch (const BudgetError& error) {
    const std::int64_t elsewhere = limit - room - counted_bytes_;
    if (elsewhere == 0) {
      throw;
    }
    const std::int64_t required = error.required_bytes() + elsewhere;
    throw BudgetError(
        concat(
            format_bytes(limit), " is too little for ", plan_->model,
            " with this batch: the least that works is ", format_bytes(required), ".\n",
            describe_peak(setting(key), leanest(setting(key))), "Beside that, ",
            format_bytes(elsewhere),
            " is held by reserves, gradients of earlier steps and other runners.\nTry a budget of ",
            budget_flag_for(required), "."),
        required);
  }
}

std::optional<Fitting> ScheduleCache::refit(Key key, const Choice& begun, std::int64_t room) {
  key.streaming = begun.streaming;
  return answer(key, begun.schedule, room);
}

void ScheduleCache::retreat(const Key& key, const Choice& failed, std::string_view cause) {
  const std::int64_t floor = leanest(setting(key)).peak_bytes;
  if (failed.peak_bytes <= floor) {
    const std::int64_t required = floor - counted_bytes_ + standing_bytes_;
    throw BudgetError(
        concat("an allocation failed although ", plan_->model,
               " ran in its smallest chunks, which should take ", format_bytes(required),
               ". Free some of the device's memory, raise the budget, or use a smaller batch.",
               cause.empty() ? "" : "\nThe last error: ", cause.substr(0, cause.find('\n'))),
        required);
  }
  const std::scoped_lock lock(mutex_);
  // Most often a library's workspace was a little larger than planned. So the first retreat gives
  // up an eighth of what lies above the floor, the second a quarter, and later ones half.
  const std::int64_t earlier = std::ranges::count(ceilings_, key, &Ceiling::key);
  const std::int64_t parts = 8 >> std::min<std::int64_t>(earlier, 2);
  remember(ceilings_, {key, failed.peak_bytes - 1 - ((failed.peak_bytes - floor - 1) / parts)});
}

std::int64_t ScheduleCache::required_bytes(const Key& key) const {
  return leanest(setting(key)).peak_bytes - counted_bytes_ + standing_bytes_;
}

}  // namespace koila
