#include "runtime/distributed/rank_plan.h"

#include "runtime/plan/ranks.h"
#include "runtime/support/budget.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

std::string divided(const std::string& budget, int ranks) {
  constexpr std::int64_t kAll = std::int64_t{1} << 40;
  const Budget whole = resolve_budget(budget, [] { return FreeMemory{.bytes = kAll}; });
  if (!whole.relative) return budget;
  return concat(std::fixed, 100.0 * static_cast<double>(whole.bytes) / kAll / ranks, "%");
}

}  // namespace

PlanFile read_rank_plan(const std::filesystem::path& path, const Group& group,
                        RunnerOptions& options) {
  PlanFile file = read_plan(path);
  if (const auto number = stage_of(file.plan);
      number && number->stage == 0 && number->stages == group.size() && group.rank() > 0) {
    file = read_plan(stage_path(path, group.rank()));
  }
  const auto& local_rank = group.local_rank();
  if (local_rank && file.plan.device == "cuda")
    file.plan.device = concat("cuda:", local_rank->rank);
  const std::string& budget = options.budget.empty() ? file.plan.budget : options.budget;
  if (local_rank && file.plan.device == "cpu" && !options.shared_budget && !budget.empty()) {
    options.budget = divided(budget, local_rank->size);
  }
  return file;
}

}  // namespace koila
