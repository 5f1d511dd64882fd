#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>

#include "koila/types.h"
#include "runtime/memory/budget_state.h"
#include "runtime/plan/plan.h"

namespace koila {

/// Fills a contiguous CPU tensor of the buffer's type and shape.
using WeightSource = std::function<void(const Buffer& buffer, const at::Tensor& into)>;

/// A runner's parameters, state and constants, and the room that it keeps for its caller.
class Weights {
 public:
  /// `reserved_bytes` is charged too. Throws BudgetError if all this does not fit. With no
  /// `source` it holds nothing, and each call brings its weights.
  Weights(const Plan& plan, const WeightSource& source, BudgetState& budget,
          std::int64_t reserved_bytes);

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  /// Throws Error if the caller has changed the tensor's type, shape, layout or device.
  [[nodiscard]] const at::Tensor& checked(const Buffer& buffer) const;

  [[nodiscard]] const NamedTensors& trained() const { return trained_; }
  /// The state that a training step updates.
  [[nodiscard]] const NamedTensors& updated() const { return updated_; }
  [[nodiscard]] NamedTensors with_role(Role role) const;

 private:
  void declare(const Program& program);
  void pair_results(const Program& program);

  c10::Device device_;
  std::map<std::string, const Buffer*> buffers_;
  std::int64_t bytes_ = 0;
  Charge reserved_;
  NamedTensors tensors_;
  NamedTensors trained_;
  NamedTensors updated_;
};

}  // namespace koila
