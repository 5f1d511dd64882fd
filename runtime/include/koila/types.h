#pragma once

// What a runner takes and gives. <koila/runner.h> includes this.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "koila/budget.h"
#include "koila/error.h"

namespace koila {

using NamedTensors = std::map<std::string, at::Tensor>;
using NamedShapes = std::map<std::string, std::vector<std::int64_t>>;

struct RunnerOptions {
  /// A size as MemoryBudget takes it. By default it is the plan's, and "auto" is resolved again.
  std::string budget;
  /// A budget that other runners use too, in place of `budget`.
  std::optional<MemoryBudget> shared_budget;
  /// Left free inside the budget, for the caller's own work.
  std::int64_t reserve_bytes = 0;
  /// Whose state to leave room for: "none", "sgd", "momentum" or "adam". By default it is the
  /// plan's, or "adam" when a plan that was compiled for a size is loaded with "auto".
  std::string optimizer;
  std::uint64_t seed = 0;
};

struct StepResult {
  at::Tensor loss;  // undefined if the plan has none
  NamedTensors outputs;
  /// From step(), for the inputs that --grad-input named. Undefined if the loss ignores one.
  NamedTensors input_gradients;
  std::int64_t chunks = 0;  // the loop iterations that the call took

  /// The only output. Throws Error if there are several, or none.
  [[nodiscard]] at::Tensor output() const;
};

/// Dropout masks are a function of these two numbers, whatever the budget.
struct RandomState {
  std::uint64_t seed = 0;
  std::int64_t step = 0;  // how many training calls have completed
  bool operator==(const RandomState&) const = default;
};

}  // namespace koila
