#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "koila/runner.h"
#include "runtime/execute/execution.h"
#include "runtime/execute/scale_search.h"

namespace koila {

/// What a forward call leaves for its backward.
class SavedForward;
class Group;
class StepCoordinator;

/// What stands behind a Runner: it admits calls to the budget, starts them again when memory runs
/// out, and commits those that complete. It knows nothing of autograd.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  Engine(Plan plan, const WeightSource& source, const RunnerOptions& options);

  /// For a plan that was compiled with --ranks or --stages, before its first call.
  void join(std::shared_ptr<Group> group);

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] const MemoryBudget& budget() const { return budget_; }
  [[nodiscard]] const Weights& weights() const { return weights_; }
  /// The program of the current mode.
  Entry& entry();
  void set_training(bool on);
  [[nodiscard]] bool is_training() const { return training_; }
  [[nodiscard]] RandomState random_state() const;
  void set_random_state(const RandomState& state);
  /// See Runner::set_loss_scale.
  void set_loss_scale(std::optional<double> scale);
  [[nodiscard]] bool scales_loss() const { return main_.scales_loss(); }
  std::int64_t required_bytes(const NamedShapes& shapes);
  /// Outputs that stream then lie in nameless files there. Call this before any step.
  void stream_outputs_to(std::string folder) { folders_.outputs = std::move(folder); }

  struct Stepped {
    StepResult result;
    std::int64_t planned_peak_bytes = 0;
    std::int64_t restarts = 0;
  };
  /// The whole program. `output_gradients` is for one whose loss is the caller's.
  Stepped step(Entry& entry, const NamedTensors& inputs, const NamedTensors& output_gradients = {},
               Profile* profile = nullptr);

  /// For an engine that was given no weights, and a program whose weights and gradients are all
  /// spilled. Those are among the inputs and outputs. See Request for the other arguments.
  StepResult call(const NamedTensors& inputs, std::set<std::string> prepaid,
                  std::function<void()> poll, Exchange exchange = {});

  struct Forwarded {
    StepResult result;
    std::shared_ptr<SavedForward> saved;  // null unless `keep`
  };
  /// Commits buffers and the random state, but no gradient.
  Forwarded forward(Entry& entry, const NamedTensors& inputs, bool keep);
  /// Throws Error if what the forward call read has been changed since.
  static void check_unchanged(const SavedForward& saved);
  /// Runs the forward call again first, if what it kept has been evicted or used, or was made for
  /// another loss scale. `loss_gradient` is for a program that holds its loss, and
  /// `output_gradients` for one that does not. A gradient that none of them reaches is undefined.
  StepGradients backward(SavedForward& saved, const NamedTensors& inputs,
                         const at::Tensor& loss_gradient, const NamedTensors& output_gradients);

 private:
  using Work = std::function<void(std::unique_ptr<Execution>& execution, bool resumed)>;

  Request request_for(Entry& entry, const NamedTensors& inputs, const Bindings& known = {}) const;
  /// The same, after running the program's parts. Their figures go into `totals`.
  Request run_parts(Entry& entry, const NamedTensors& inputs, const Bindings& known,
                    Stepped& totals, Profile* profile = nullptr);
  /// None if the loss scale did not suit the step, which then has changed nothing.
  std::optional<Stepped> take_step(Request request, const NamedTensors& output_gradients,
                                   Profile* profile);
  [[nodiscard]] std::unique_lock<std::mutex> lock_effects(const Entry& entry);
  /// Does `work` inside the budget, and again in smaller chunks each time that memory runs out.
  /// Returns how often it did.
  std::int64_t attempt(const Request& request, SavedForward* saved, const Work& work);
  void advance_random_state(const Entry& entry);

  MemoryBudget budget_;
  Plan plan_;
  Folders folders_;
  Weights weights_;
  Entry main_;
  std::optional<Entry> eval_;
  std::shared_ptr<StepCoordinator> coordinator_;
  std::atomic<bool> training_ = true;
  std::mutex effects_mutex_;  // for the next two as well
  std::optional<double> loss_scale_;
  ScaleSearch scale_search_{plan_};
  /// The last backward call's. A program that holds its loss needs it in the forward call.
  std::atomic<double> expected_loss_gradient_ = 1;
  mutable std::mutex random_mutex_;
  RandomState random_;
};

}  // namespace koila
