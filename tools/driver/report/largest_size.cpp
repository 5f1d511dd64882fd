#include "tools/driver/report/largest_size.h"

#include <optional>

#include "koila/error.h"
#include "runtime/cost/placement.h"
#include "tools/driver/report/report.h"

namespace koila {
namespace {

// How far below the limit to look for a size that an equality accepts, such as a multiple of 32.
constexpr std::int64_t kMaxStepsDown = 1 << 16;

const Guard* broken_guard(const Setting& setting, bool equalities) {
  for (const Guard& guard : setting.program.guards) {
    const std::int64_t slack = (guard.right - guard.left).evaluate(setting.sizes);
    if (guard.equal ? equalities && slack != 0 : slack < 0) return &guard;
  }
  return nullptr;
}

/// None where the sizes make no sense: a tensor is negative, or too large to count.
std::optional<std::int64_t> floor_of(const Setting& setting, bool equalities) {
  try {
    if (broken_guard(setting, equalities) == nullptr) return floor_with_parts(setting);
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

LargestSize largest_size(const Plan& plan, const std::string& name, std::int64_t budget,
                         std::int64_t most) {
  const auto at = [&](std::int64_t size) {
    Setting setting = setting_of(plan);
    setting.sizes.set(Symbol(name), size);
    return setting;
  };
  // The hint is a size that the model takes, so one that it refuses is too small or too large as
  // it is below or above that.
  const std::int64_t hint = plan.hints.at(name);
  std::int64_t low = 0;
  std::int64_t high = most + 1;
  while (high - low > 1) {
    const std::int64_t middle = low + (high - low) / 2;
    const std::optional<std::int64_t> floor = floor_of(at(middle), false);
    ((floor ? *floor <= budget : middle < hint) ? low : high) = middle;
  }

  for (std::int64_t size = low; size > 0;
       size = size > hint && low - size >= kMaxStepsDown ? hint : size - 1) {
    const std::optional<std::int64_t> floor = floor_of(at(size), true);
    if (!floor || *floor > budget) continue;
    const Guard* guard = broken_guard(at(high), low - size >= kMaxStepsDown);
    return {size, guard == nullptr ? "" : guard->source};
  }
  return {};
}

}  // namespace koila
