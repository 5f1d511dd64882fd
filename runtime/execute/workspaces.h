#pragma once

#include "runtime/memory/budget_state.h"
#include "runtime/plan/machine.h"
#include "runtime/plan/plan.h"

namespace koila {

inline bool measure_workspaces(Plan&, const Machine&, BudgetState&) { return false; }

}  // namespace koila
