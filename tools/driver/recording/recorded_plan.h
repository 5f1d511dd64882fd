#pragma once

// The plan of a recorded step. It holds no weight: each run is given them, as it is its inputs.

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/plan/plan.h"
#include "tools/driver/recording/step_memory.h"

namespace koila {

class Engine;

class RecordedPlan {
 public:
  /// Compiles the text that import_recording reads. The budget holds `held_bytes` beside the step,
  /// and another budget counts `prepaid_bytes` of its weights. `spill` is as in a Plan, and
  /// the weights and gradients at the given positions lie there. With a `dry_device`, the plan is
  /// for that device, which need not exist, and gives only its reports. Throws as `compile` does.
  RecordedPlan(StepMemory memory, std::string_view recording, const std::string& model,
               std::int64_t held_bytes, std::int64_t prepaid_bytes, const std::string& spill,
               const std::vector<std::size_t>& spilled_inputs,
               const std::vector<std::size_t>& spilled_outputs, const std::string& dry_device);
  /// From what `save` gave.
  RecordedPlan(StepMemory memory, std::string_view saved);

  [[nodiscard]] std::string save() const;

  /// The recording's `sizes` for inputs of these shapes. None if the plan does not take them.
  [[nodiscard]] std::optional<std::vector<std::int64_t>> sizes(
      const std::vector<std::vector<std::int64_t>>& shapes) const;

  struct Results {
    std::vector<at::Tensor> outputs;  // gradients have the type of their sums
    std::int64_t chunks = 0;
  };
  /// An Exchange, by positions. The gradients that it is given are undefined among the results.
  using Visit = std::function<void(const std::vector<std::size_t>& needed,
                                   const std::map<std::size_t, at::Tensor>& finished)>;
  /// `prepaid` are the positions of the inputs that another budget counts. `poll` is called between
  /// kernels, and may throw to end the run.
  [[nodiscard]] Results run(const std::vector<at::Tensor>& inputs, std::int64_t held_bytes,
                            const std::vector<std::size_t>& prepaid, std::function<void()> poll,
                            const Visit& visit) const;

  [[nodiscard]] std::string summary() const;
  [[nodiscard]] std::string report() const;
  [[nodiscard]] std::string page() const;

 private:
  void load(Plan plan);
  /// As it was compiled.
  [[nodiscard]] Plan plan() const;

  StepMemory memory_;
  std::vector<std::string> inputs_;
  std::vector<std::string> outputs_;
  Shape sizes_;
  std::vector<Buffer> buffers_;  // with their own roles
  std::shared_ptr<Engine> engine_;
  std::optional<Plan> dry_;  // in the engine's place
};

}  // namespace koila
