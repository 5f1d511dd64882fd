#include "runtime/execute/entry.h"

#include <algorithm>

#include "runtime/support/fail.h"

namespace koila {

Entry::Entry(const Plan& plan, const Program& program, c10::Device device,
             std::int64_t standing_bytes)
    : program_(&program),
      device_(device),
      schedule_cache_(plan, program, device.is_cuda(), standing_bytes),
      executables_(program.schedules.size()) {
  // An executable is large and most are never chosen, so these are not kept.
  for (const Schedule& schedule : program.schedules) {
    const bool pauses = Executable(program, schedule, device).pauses();
    if (&schedule != &program.schedules.front() && pauses != pauses_) {
      fail("only some of the plan's schedules have a backward entry");
    }
    pauses_ = pauses;
  }
  for (const ProgramPart& part : program.parts)
    parts_.push_back(std::make_unique<Entry>(plan, part.program, device, standing_bytes));
}

const Buffer& Entry::buffer(BufferId id) const {
  return program_->buffers.at(static_cast<std::size_t>(id));
}

std::vector<BufferId> Entry::ids(Role role) const {
  std::vector<BufferId> ids;
  for (std::size_t i = 0; i < program_->buffers.size(); ++i) {
    if (program_->buffers[i].role == role) ids.push_back(static_cast<BufferId>(i));
  }
  return ids;
}

const Executable& Entry::executable(std::size_t schedule) {
  const std::scoped_lock lock(mutex_);
  std::unique_ptr<Executable>& executable = executables_.at(schedule);
  if (!executable) {
    executable = std::make_unique<Executable>(*program_, program_->schedules[schedule], device_);
  }
  return *executable;
}

bool Entry::differentiates() const {
  return !ids(Role::gradient).empty() || !ids(Role::input_gradient).empty();
}

bool Entry::scales_loss() const {
  return std::ranges::any_of(ids(Role::seed),
                             [this](BufferId id) { return is_floating(buffer(id).dtype); });
}

bool Entry::has_effects() const {
  return differentiates() || !ids(Role::update).empty() || !ids(Role::seed).empty() ||
         !parts_.empty();
}

}  // namespace koila
