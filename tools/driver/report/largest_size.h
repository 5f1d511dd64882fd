#pragma once

#include <cstdint>
#include <string>

#include "runtime/plan/plan.h"

namespace koila {

struct LargestSize {
  std::int64_t size = 0;  // 0 if none fits
  std::string guard;      // the node whose guard stops it growing, if the budget does not
};

/// The largest value up to `most` of one of a plan's sizes, with the others at their hints, at
/// which its guards hold and its floor is inside the budget.
LargestSize largest_size(const Plan& plan, const std::string& name, std::int64_t budget,
                         std::int64_t most);

}  // namespace koila
