#pragma once

// The rates that were measured on this machine, in the user's cache. They only predict.

#include "runtime/cost/cost_model.h"

namespace koila {

/// The measured rates, or cost_model_of(machine) where none are kept or their file is damaged.
CostModel known_rates(const Machine& machine);

/// A cache that cannot be written only means that they are measured again.
void keep_rates(const Machine& machine, const CostModel& rates);

}  // namespace koila
