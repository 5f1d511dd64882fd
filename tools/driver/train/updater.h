#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "koila/runner.h"
#include "runtime/collectives/group.h"
#include "tools/driver/train/recipe.h"

namespace koila {

/// The value of RunnerOptions::optimizer that leaves room for an Updater's state.
std::string optimizer_to_reserve(const Recipe& recipe);

/// SGD and AdamW with PyTorch's arithmetic. torch::optim would make temporaries of a weight's
/// size, for which the budget has no room; this makes none.
class Updater {
 public:
  /// `stages` is the group among which the parameters are divided, if they are. The state of those
  /// that lie in files goes to `spill_folder`.
  Updater(Recipe recipe, NamedTensors parameters, Group* stages, const std::string& spill_folder);

  /// Applies the gradients, and overwrites them. `step` counts from 1. Returns their norm before
  /// clipping; if that is not finite, nothing has changed.
  double update(std::int64_t step, double learning_rate);

  /// The moments, as "optimizer/KIND/PARAMETER". Writing to these tensors restores them.
  [[nodiscard]] const NamedTensors& state() const { return state_; }

 private:
  /// The pieces are of a weight, its gradient and its state.
  void update_sgd(const std::vector<at::Tensor>& pieces, double learning_rate) const;
  void update_adamw(const std::vector<at::Tensor>& pieces, std::int64_t step,
                    double learning_rate) const;

  Recipe recipe_;
  NamedTensors parameters_;
  Group* stages_;
  NamedTensors state_;
};

}  // namespace koila
