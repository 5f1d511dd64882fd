#include "tools/driver/compile/fit.h"

#include <iostream>
#include <nlohmann/json.hpp>

#include "runtime/cost/placement.h"
#include "runtime/cost/simulate.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"
#include "runtime/support/printable.h"
#include "tools/driver/compile/compile.h"
#include "tools/driver/compile/flags.h"
#include "tools/driver/report/largest_size.h"
#include "tools/driver/report/report.h"

namespace koila {
namespace {

constexpr std::int64_t kMostSize = 1'000'000'000;
constexpr int kMaxRounds = 5;

/// Every plan holds its floor's schedule, whatever its budget. Size 0 stands for the hint.
Plan plan_at(const FitOptions& options, std::int64_t size, bool unchunked) {
  CompileOptions compiling = options.compile;
  compiling.budget = kAmpleBudget;
  compiling.with_eval = false;
  compiling.shapes_only = true;
  compiling.unchunked = unchunked;
  if (size > 0) {
    std::erase_if(compiling.dims,
                  [&](const std::string& dim) { return dim.starts_with(options.dim + "="); });
    compiling.dims.push_back(concat(options.dim, "=", size));
  }
  Plan plan = compile(options.model, compiling).plan;
  // The ample budget has kept weights in memory that a small one would spill.
  if (!unchunked) place_weights(plan, this_machine(plan.device != "cpu"), 0);
  return plan;
}

/// The planner works at one size, and may find more or less at another. So an answer counts only
/// once the plan that was made for it fits.
LargestSize largest_chunked(const FitOptions& options, std::int64_t budget,
                            const LargestSize& unchunked) {
  LargestSize best = unchunked;
  Plan plan = plan_at(options, unchunked.size, false);
  for (int round = 1;; ++round) {
    const std::int64_t planned = plan.hints.at(options.dim);
    const LargestSize found = largest_size(plan, options.dim, budget, kMostSize);
    if (found.size >= planned && planned >= best.size)
      best = {planned, found.size == planned ? found.guard : ""};
    if (found.size <= best.size || round == kMaxRounds) break;
    plan = plan_at(options, found.size, false);
  }
  if (best.size == 0) {
    const Setting setting = setting_of(plan);
    const Choice floor = leanest(setting);
    fail("no ", options.dim, " fits in --budget ", format_bytes(budget), ". At ",
         plan.hints.at(options.dim), ", the least that works is ", format_bytes(floor.peak_bytes),
         ":\n", describe_peak(setting, floor));
  }
  return best;
}

void check_dim(const Plan& plan, const std::string& dim) {
  if (plan.hints.contains(dim)) return;
  std::string names;
  for (const auto& [name, hint] : plan.hints) names += (names.empty() ? "" : ", ") + name;
  fail(plan.model, " has no size '", dim,
       "' to maximize. It has: ", names.empty() ? "none" : names);
}

std::string describe(const std::string& dim, const LargestSize& largest) {
  if (largest.size == 0) return "none fits";
  std::string text = concat(dim, " = ", largest.size);
  if (largest.size == kMostSize) return text + ", where the search ends";
  return largest.guard.empty()
             ? text
             : concat(text, ", the most that ", printable(largest.guard), " takes");
}

}  // namespace

void find_fit(FitOptions options) {
  read_plan_options(options.compile);  // for its usage errors, since the budget is replaced below
  Plan whole = plan_at(options, 0, true);
  if (whole.hints.contains(options.dim + '?')) options.dim += '?';  // it may be 0
  check_dim(whole, options.dim);
  const Budget budget = budget_on(whole.device, options.compile.budget);
  if (budget.relative && options.compile.optimizer.empty() && !options.compile.inference) {
    options.compile.optimizer = "adam";
    whole.optimizer = Optimizer::adam;
  }
  const LargestSize unchunked = largest_size(whole, options.dim, budget.bytes, kMostSize);
  const LargestSize chunked = largest_chunked(options, budget.bytes, unchunked);

  whole.hints.erase(options.dim);
  if (options.json) {
    std::cout << nlohmann::json{{"dim", options.dim},
                                {"budget_bytes", budget.bytes},
                                {"other_sizes", whole.hints},
                                {"chunked", chunked.size},
                                {"unchunked", unchunked.size}}
              << '\n';
    return;
  }
  std::cout << printable(whole.model) << " in " << format_bytes(budget.bytes) << " on "
            << whole.device;
  for (const auto& [name, size] : whole.hints) std::cout << ", " << name << " = " << size;
  std::cout << "\n  with chunking     " << describe(options.dim, chunked)
            << "\n  without chunking  " << describe(options.dim, unchunked) << '\n';
}

}  // namespace koila
