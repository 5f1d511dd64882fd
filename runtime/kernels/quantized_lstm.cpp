// The kernel of koila::quantized_lstm, in ATen's operators, so that it runs on any device.

#include <ATen/ops/aminmax.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "runtime/kernels/array.h"

namespace koila {
namespace {

/// float64 holds the sums of the integer products exactly.
at::Tensor quantized_state_product(const at::Tensor& state, const at::Tensor& weight,
                                   const at::Tensor& scales) {
  const auto [least, most] = at::aminmax(state);
  const at::Tensor low = least.clamp_max(0);
  const at::Tensor range = most.clamp_min(0).sub(low);
  const at::Tensor scale = range.div(255).masked_fill(range.eq(0), 1);
  const at::Tensor zero = low.neg().div(scale).clamp(0, 255).round();
  const at::Tensor steps = state.div(scale).round_().add_(zero).clamp_(0, 255).sub_(zero);
  return steps.to(at::kDouble).mm(weight).to(at::kFloat).mul_(scales.mul(scale));
}

void run_quantized_lstm(const at::Tensor& states, const at::Tensor& cell, const at::Tensor& inputs,
                        const at::Tensor& weight, const at::Tensor& scales,
                        const at::Tensor& first_state, const at::Tensor& first_cell) {
  require(states.dim() == 3 && inputs.dim() == 3 && states.size(0) == inputs.size(0),
          "quantized_lstm needs a state for each step");
  if (cell.numel() == 0) return;
  const c10::DeviceGuard guard(states.device());
  const at::Tensor wide = weight.to(at::kDouble);
  cell.copy_(first_cell);
  for (std::int64_t step = 0; step < inputs.size(0); ++step) {
    const at::Tensor state = step == 0 ? first_state : states[step - 1];
    const auto gates = quantized_state_product(state, wide, scales).add_(inputs[step]).chunk(4, 1);
    cell.mul_(gates.at(2).sigmoid()).add_(gates.at(0).sigmoid().mul_(gates.at(3).tanh()));
    states[step].copy_(gates.at(1).sigmoid().mul_(cell.tanh()));
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(koila, library) {
  library.def(
      "quantized_lstm(Tensor(a!) states, Tensor(b!) cell, Tensor inputs, Tensor weight, "
      "Tensor scales, Tensor first_state, Tensor first_cell) -> ()",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, run_quantized_lstm));
}

}  // namespace koila
