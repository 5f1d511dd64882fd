#pragma once

// Engines from plans and weights, and a step in the terms of `koila run`. Not installed.

#include <cstdint>
#include <filesystem>
#include <memory>

#include "koila/runner.h"
#include "runtime/execute/tensor_file.h"
#include "runtime/plan/plan.h"

namespace koila {

class Group;
struct Profile;

/// Copies from `weights`, by each buffer's name.
WeightSource weights_from(NamedTensors weights);

/// `Runner(make_engine(...))` gives it the public interface. With no group, it works alone.
std::shared_ptr<Engine> make_engine(Plan plan, const WeightSource& weights,
                                    const RunnerOptions& options = {},
                                    std::shared_ptr<Group> group = nullptr);

/// From a plan's file and the weights beside it. Errors name the file.
std::shared_ptr<Engine> load_engine(const std::filesystem::path& plan, const RunnerOptions& options,
                                    bool with_eval = true, std::shared_ptr<Group> group = nullptr);

/// In a plan for --precision fp16, throws Error for a result that is not finite. It is for calls
/// that no ScaleSearch judges.
void check_float16_range(const Plan& plan, const NamedTensors& results);

struct RunReport {
  /// "loss", "grad/PARAMETER", "grad/INPUT", "state/BUFFER" and "output/NAME", as they apply.
  NamedTensors tensors;
  std::int64_t peak_bytes = 0;          // measured, over the life of the budget
  std::int64_t planned_peak_bytes = 0;  // simulated, for this step
  std::int64_t chunks = 0;
  std::int64_t restarts = 0;  // after a failed allocation, which means that the simulation is low
};

/// Clears the gradients and runs one step. Where the loss is the caller's, `inputs` holds
/// "grad/OUTPUT" too.
RunReport run_step(Runner& runner, const NamedTensors& inputs, Profile* profile = nullptr);

}  // namespace koila
