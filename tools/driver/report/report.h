#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>

#include "runtime/cost/simulate.h"
#include "runtime/support/budget.h"

namespace koila {

/// A --budget that anything fits in, for a plan that is only made to be asked about.
constexpr const char* kAmpleBudget = "1024TiB";

/// A plan's main program at its hints, on this machine.
Setting setting_of(const Plan& plan);

/// Resolves a budget without touching a GPU, so for one it must be a size.
Budget budget_on(const std::string& device, std::string_view text);

/// What a plan does at the sizes it was tuned for, in this budget and on this machine, as
/// docs/inspect.schema.json describes it. Every view is made from this. Throws BudgetError.
nlohmann::json report_of(const Plan& plan, std::int64_t budget);

/// What only the page shows, since it takes many simulations: "unchunked", the memory over a step
/// in which every sweep has one chunk, and "tradeoff", the predicted time for a range of budgets.
nlohmann::json curves_of(const Plan& plan, std::int64_t budget);

}  // namespace koila
