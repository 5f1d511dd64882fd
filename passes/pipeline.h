#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compiler/ir/graph.h"
#include "passes/partition/compiled.h"
#include "passes/transform/objective.h"

namespace koila {

struct PlanOptions {
  Objective objective;
  std::map<std::string, std::string> objective_flags;  // for Plan::objective
  std::string model;                                   // for messages
  std::string device = "cpu";
  std::string budget;  // as the user wrote it; by default, budget_bytes
  std::int64_t budget_bytes = std::int64_t{1} << 50;
  Optimizer optimizer = Optimizer::none;
  std::optional<std::int64_t> max_chunk;
  bool pinned_chunk = false;
  std::string spill;                     // a folder for what does not fit, or kSpillToHost
  bool stream = false;                   // inputs and outputs may lie outside the budget
  std::optional<DType> mixed_precision;  // what products round to
  int ranks = 0;                         // data-parallel ones to plan for, if any
  int stages = 1;
  bool unchunked = false;  // one schedule with no sweep, to compare others with
  bool rewrite = true;     // false leaves out the passes that only make it faster
  /// Marks the buffers that are spilled, where that is not the planner's to choose.
  std::function<void(Program&)> place;
  /// Called after each pass.
  std::function<void(std::string_view pass, const Graph&)> observe;
};

/// The names that `observe` is called with, in order.
const std::vector<std::string>& pass_names();

/// Runs the passes before the planner: from a model to one graph of its whole step.
Graph make_step(Graph model, const PlanOptions& options);

/// `eval` is the same model imported for inference. Throws BudgetError below the floor.
Compiled make_plan(Graph model, const PlanOptions& options,
                   std::optional<Graph> eval = std::nullopt);

}  // namespace koila
