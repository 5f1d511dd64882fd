#include "runtime/cost/placement.h"

#include <algorithm>
#include <limits>
#include <set>
#include <string_view>
#include <utility>

namespace koila {
namespace {

/// A smaller weight is not worth a transfer.
constexpr std::int64_t kLeastSpilledWeight = std::int64_t{16} << 10U;

std::set<std::string_view> trained_names(const Program& program) {
  std::set<std::string_view> trained;
  for (const Buffer& buffer : program.buffers) {
    if (buffer.role == Role::gradient) trained.insert(buffer.name);
  }
  return trained;
}

/// All or none, so that an optimiser finds them on one device.
void spill_trained(Program& program, bool spilled) {
  const std::set<std::string_view> trained = trained_names(program);
  for (Buffer& buffer : program.buffers) {
    if ((buffer.role == Role::parameter || buffer.role == Role::gradient) &&
        trained.contains(buffer.name)) {
      buffer.spilled = spilled;
    }
  }
  for (ProgramPart& part : program.parts) copy_placement(program, part.program);
}

/// The largest first. To keep those also makes the blocks for staging smaller.
std::vector<std::pair<std::int64_t, Buffer*>> frozen_weights(Program& program) {
  const std::set<std::string_view> trained = trained_names(program);
  std::vector<std::pair<std::int64_t, Buffer*>> frozen;
  for (Buffer& buffer : program.buffers) {
    if (!is_weight(buffer.role) || buffer.role == Role::state || trained.contains(buffer.name))
      continue;
    const std::int64_t bytes = bytes_of(buffer).evaluate({});
    if (bytes >= kLeastSpilledWeight) frozen.emplace_back(bytes, &buffer);
  }
  std::ranges::stable_sort(frozen, std::greater<>(), [](const auto& one) { return one.first; });
  return frozen;
}

}  // namespace

void allow_streaming(Plan& plan) {
  const bool forward_only = std::ranges::none_of(plan.main.buffers, [](const Buffer& buffer) {
    return buffer.role == Role::gradient || buffer.role == Role::input_gradient;
  });
  for (Buffer& buffer : plan.main.buffers) {
    if (buffer.role == Role::input || (forward_only && buffer.role == Role::output))
      buffer.spilled = !buffer.shape.empty();
  }
}

void place_weights(Plan& plan, const Machine& machine, std::int64_t budget) {
  if (plan.spill.empty()) return;
  const auto frozen = frozen_weights(plan.main);
  const auto keep = [&](std::int64_t room) {
    for (const auto& [bytes, buffer] : frozen) {
      buffer->spilled = bytes > room;
      if (!buffer->spilled) room -= bytes;
    }
    for (ProgramPart& part : plan.main.parts) copy_placement(plan.main, part.program);
  };

  keep(budget == INT64_MAX ? budget : 0);
  spill_trained(plan.main, budget <= 0);
  if (budget > 0 && budget < INT64_MAX) {
    const Setting setting{plan, plan.main, hints_of(plan), machine};
    spill_trained(plan.main, floor_with_parts(setting) > budget);
    const std::int64_t spare = std::max<std::int64_t>(budget - leanest(setting).peak_bytes, 0);
    std::int64_t total = 0;
    for (const auto& [bytes, buffer] : frozen) total += std::min(bytes, budget - total);
    // Weights that leave the step half of the room stay, whichever schedules have been found yet.
    std::pair<double, std::int64_t> best{std::numeric_limits<double>::infinity(), budget};
    if (total > spare / 2) {
      best.second = 0;
      for (const std::int64_t room : {budget, spare / 8 * 7, spare / 2, std::int64_t{0}}) {
        keep(room);
        if (const auto choice = fastest_fit(setting, budget);
            choice && choice->seconds < best.first)
          best = {choice->seconds, room};
      }
    }
    keep(best.second);
    if (!plan.main.parts.empty() && floor_with_parts(setting) > budget) keep(0);
  }
  if (plan.eval) copy_placement(plan.main, *plan.eval);
}

void copy_placement(const Program& from, Program& to) {
  std::set<std::pair<Role, std::string_view>> spilled;
  for (const Buffer& buffer : from.buffers) {
    if (buffer.spilled) spilled.emplace(buffer.role, buffer.name);
  }
  for (Buffer& buffer : to.buffers) buffer.spilled = spilled.contains({buffer.role, buffer.name});
  for (ProgramPart& part : to.parts) copy_placement(to, part.program);
}

std::int64_t largest_spilled_weight(const Setting& setting) {
  std::int64_t largest = 0;
  for (const Buffer& buffer : setting.program.buffers) {
    if (buffer.spilled && (is_weight(buffer.role) || buffer.role == Role::gradient))
      largest = std::max(largest, bytes_of(buffer).evaluate(setting.sizes));
  }
  return charged_bytes(largest, setting.machine.cuda);
}

std::int64_t spared_bytes(const Setting& setting, Streaming streaming) {
  std::int64_t total = 0;
  for (const Buffer& buffer : setting.program.buffers) {
    if (!is_spilled(buffer, streaming)) continue;
    const std::int64_t bytes =
        charged_bytes(bytes_of(buffer).evaluate(setting.sizes), setting.machine.cuda);
    if (__builtin_add_overflow(total, bytes, &total)) return INT64_MAX;
  }
  return total - largest_spilled_weight(setting);
}

std::int64_t peak_of_parts(const Setting& setting, std::int64_t budget) {
  std::int64_t peak = 0;
  for (const ProgramPart& part : setting.program.parts) {
    const Setting own{setting.plan, part.program, setting.sizes, setting.machine};
    peak = std::max(peak, choose(own, budget).peak_bytes);
  }
  return peak;
}

std::int64_t floor_with_parts(const Setting& setting) {
  std::int64_t floor = leanest(setting).peak_bytes;
  for (const ProgramPart& part : setting.program.parts) {
    const Setting own{setting.plan, part.program, setting.sizes, setting.machine};
    floor = std::max(floor, leanest(own).peak_bytes);
  }
  return floor;
}

std::int64_t floor_bytes(const Setting& setting) {
  if (setting.plan.spill.empty()) return floor_with_parts(setting);
  Plan plan = setting.plan;
  place_weights(plan, setting.machine, 0);
  return floor_with_parts({plan, plan.main, setting.sizes, setting.machine});
}

}  // namespace koila
