#pragma once

// Runners whose weights are the caller's own tensors. Not installed.

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "koila/runner.h"
#include "runtime/execute/weights.h"

namespace koila {

/// A runner, and its share in the charges for what it borrows.
struct BorrowingRunner {
  Runner runner;
  std::vector<std::shared_ptr<Charge>> charges;
};

/// A budget in which a tensor and its optimiser's state count once, however many runners borrow it.
/// Any thread may use it.
class SharedWeights {
 public:
  /// A share of the free memory grows by `resident_bytes`: weights that have left it already, and
  /// that the budget will count.
  SharedWeights(std::string_view size, std::string_view device, std::int64_t resident_bytes = 0);

  [[nodiscard]] const MemoryBudget& budget() const { return budget_; }
  /// The budget's size, and how it was arrived at.
  [[nodiscard]] const Budget& resolved() const { return resolved_; }

  /// The runner reads and updates `tensors` in place, and loads its other weights from `rest`.
  /// Throws BudgetError if they do not fit.
  BorrowingRunner make_runner(Plan plan, const NamedTensors& tensors, const WeightSource& rest);

 private:
  /// A tensor, or the base and offset of a view, since each runner may have a view of its own.
  using Identity = std::pair<const c10::TensorImpl*, std::int64_t>;
  /// With its bytes, and which copy this is: the tensor itself, or one of the optimiser's.
  using Key = std::tuple<Identity, std::int64_t, std::int64_t>;

  std::vector<std::shared_ptr<Charge>> charge(const std::vector<Key>& keys, const Plan& plan);

  MemoryBudget budget_;
  Budget resolved_;
  std::mutex mutex_;
  std::map<Key, std::weak_ptr<Charge>> charges_;
};

}  // namespace koila
