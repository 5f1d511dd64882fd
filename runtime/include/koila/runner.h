#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "koila/budget.h"
#include "koila/error.h"
#include "koila/types.h"

namespace koila {

class Engine;

struct InputInfo {
  std::string name;
  at::ScalarType dtype = at::kFloat;
  std::vector<std::int64_t> shape;  // -1 where the size is free
  int batch_axis = 0;
};

/// Runs a plan inside a budget. Copies refer to the same runner.
///
/// A call is a transaction: if it throws, no gradient, buffer or random state has changed, and
/// the runner is still usable. It throws BudgetError if the batch cannot fit, and Error for any
/// other bad input. Calls may come from many threads, and queue for the budget.
class Runner {
 public:
  /// Loads a plan that koilac wrote, and the weights beside it.
  explicit Runner(const std::filesystem::path& plan, const RunnerOptions& options = {});

  /// Runs a plan that holds its loss, and adds the whole batch's gradients to each parameter's
  /// grad(), as backward() would. In eval mode, or with an inference plan, it only runs forward.
  StepResult step(const NamedTensors& inputs);

  /// Runs forward. The results belong to autograd, so backward() on them, or on a loss of the
  /// caller's own, reaches the parameters and the inputs. Several calls may be outstanding.
  /// What only unused outputs depend on gets no gradient.
  StepResult forward(const NamedTensors& inputs);

  /// Whether the plan holds its loss and computes in float16, where small gradients would vanish.
  [[nodiscard]] bool scales_loss() const;
  /// step() then differentiates `scale` times the loss, and divides the gradients by it. They are
  /// not finite if it was too large. With none, the default, step() finds a scale that suits it.
  void set_loss_scale(std::optional<double> scale);

  /// The weights that train, for a torch::optim optimiser.
  [[nodiscard]] std::vector<at::Tensor> parameters() const;
  [[nodiscard]] NamedTensors named_parameters() const;
  /// The weights that do not train.
  [[nodiscard]] NamedTensors frozen_parameters() const;
  /// Running statistics.
  [[nodiscard]] NamedTensors named_buffers() const;
  /// Frees every parameter's gradient.
  void zero_grad();

  /// Eval mode turns dropout off, uses running statistics and updates nothing.
  void train(bool on = true);
  void eval() { train(false); }
  [[nodiscard]] bool is_training() const;

  /// What a call takes in the current mode. It ignores tensors under other names.
  [[nodiscard]] std::vector<InputInfo> inputs() const;
  /// The least budget in which this runner, alone, runs inputs of these shapes in the current mode.
  [[nodiscard]] std::int64_t required_bytes(const NamedShapes& shapes) const;
  [[nodiscard]] const MemoryBudget& budget() const;
  void trim() const { budget().trim(); }

  [[nodiscard]] RandomState random_state() const;
  void set_random_state(const RandomState& state);

  /// A safetensors file of what training changes: the parameters that train, the buffers that are
  /// updated, and the random state. It is written whole or not at all.
  void save(const std::filesystem::path& checkpoint) const;
  /// Changes nothing unless the file fits this plan.
  void load(const std::filesystem::path& checkpoint);

  /// For Koila's own use.
  explicit Runner(std::shared_ptr<Engine> engine) : engine_(std::move(engine)) {}
  [[nodiscard]] Engine& engine() const { return *engine_; }

 private:
  std::shared_ptr<Engine> engine_;
};

/// Every tensor of a safetensors file, in host memory.
NamedTensors read_tensors(const std::filesystem::path& path);

}  // namespace koila
