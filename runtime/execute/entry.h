#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "runtime/execute/executable.h"
#include "runtime/execute/schedule_cache.h"

namespace koila {

/// One of a plan's programs, ready to be called. Any thread may use it.
class Entry {
 public:
  /// Checks every call of every schedule.
  Entry(const Plan& plan, const Program& program, c10::Device device, std::int64_t standing_bytes);

  [[nodiscard]] const Program& program() const { return *program_; }
  [[nodiscard]] const Buffer& buffer(BufferId id) const;
  [[nodiscard]] std::vector<BufferId> ids(Role role) const;
  [[nodiscard]] ScheduleCache& schedule_cache() { return schedule_cache_; }
  const Executable& executable(std::size_t schedule);
  [[nodiscard]] Entry& part(std::size_t number) { return *parts_.at(number); }

  /// The loss is the caller's.
  [[nodiscard]] bool pauses() const { return pauses_; }
  [[nodiscard]] bool differentiates() const;
  /// Its backward part starts from Request::loss_scale, and not from 1.
  [[nodiscard]] bool scales_loss() const;
  /// Calls go one at a time, since each leaves the runner changed. So do those with parts, or what
  /// one holds between them could starve another.
  [[nodiscard]] bool has_effects() const;

 private:
  const Program* program_;
  c10::Device device_;
  ScheduleCache schedule_cache_;
  bool pauses_ = false;
  std::vector<std::unique_ptr<Entry>> parts_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Executable>> executables_;  // by schedule; null until one is chosen
};

}  // namespace koila
