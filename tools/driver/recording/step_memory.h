#pragma once

// The budget of the steps that the Python package records.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

#include "koila/budget.h"
#include "runtime/memory/ledger.h"
#include "runtime/support/budget.h"

namespace koila {

/// Between runs it counts nothing. The caller says what it holds for the time of each.
class StepMemory {
 public:
  /// A share of the free memory grows by `resident_bytes`: weights that have left it already.
  StepMemory(std::string_view size, std::string_view device, std::int64_t resident_bytes);

  [[nodiscard]] const MemoryBudget& budget() const { return budget_; }
  /// The budget's size, and how it was arrived at.
  [[nodiscard]] const Budget& resolved() const { return resolved_; }
  [[nodiscard]] const std::string& device() const { return device_; }

  /// Counts these bytes while the result lives, or as many of them as there is room for.
  [[nodiscard]] Charge hold(std::int64_t bytes) const;

  /// Counts what `work` allocates, until it returns its results. False if that did not fit.
  bool run(const std::function<std::vector<at::Tensor>()>& work, std::int64_t held_bytes) const;

 private:
  MemoryBudget budget_;
  Budget resolved_;
  std::string device_;
};

/// Of a contiguous tensor on the host.
std::string checksum_of_tensor(const at::Tensor& tensor);

}  // namespace koila
