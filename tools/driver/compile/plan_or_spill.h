#pragma once

#include <optional>

#include "passes/pipeline.h"

namespace koila {

/// As make_plan. Beside a GPU, it spills to the host if nothing else fits.
Compiled plan_or_spill(Graph model, PlanOptions options, std::optional<Graph> eval = std::nullopt);

}  // namespace koila
