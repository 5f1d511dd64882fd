#pragma once

// The gradient of a pure ATen function, from LibTorch's autograd. It is all in this header, so that
// the compiler can measure the very call that the runtime makes, and not link the runtime.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/AutogradState.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <utility>
#include <vector>

namespace koila {

/// A call of a gradient takes these after the function's own arguments. Tensors are numbered in
/// order, through lists too. It returns the wanted gradients, or with `joined`, one flat tensor.
inline void add_gradient_parameters(std::vector<c10::Argument>& parameters) {
  parameters.emplace_back("gradients", c10::ListType::ofTensors());
  parameters.emplace_back("of_results", c10::ListType::ofInts());
  parameters.emplace_back("wanted_arguments", c10::ListType::ofInts());
  parameters.emplace_back("joined", c10::BoolType::get());
}

inline std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) tensors.push_back(value.toTensor());
    if (!value.isList()) continue;
    for (const at::Tensor& item : tensors_in(value.toListRef())) tensors.push_back(item);
  }
  return tensors;
}

/// Runs the function again and then its backward, on this thread. It sets `requires_grad` on the
/// wanted arguments, so each must be a tensor of its own, though it may share memory.
/// It returns the tensors that autograd reached; the others get zeros.
inline std::vector<std::int64_t> call_gradient(const c10::OperatorHandle& function,
                                               std::vector<c10::IValue>& stack) {
  const bool joined = torch::jit::pop(stack).toBool();
  const std::vector<std::int64_t> wanted = torch::jit::pop(stack).toIntVector();
  const std::vector<std::int64_t> of_results = torch::jit::pop(stack).toIntVector();
  const std::vector<at::Tensor> given = tensors_in(torch::jit::pop(stack));

  // A step runs with autograd off. This turns it on, and puts back what the next two lines change.
  const c10::InferenceMode recording(false);
  c10::impl::tls_set_dispatch_key_excluded(c10::DispatchKey::ADInplaceOrView, false);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  const std::vector<at::Tensor> arguments = tensors_in(stack);
  std::vector<at::Tensor> variables;
  variables.reserve(wanted.size());
  for (const std::int64_t i : wanted) variables.push_back(arguments.at(i).set_requires_grad(true));
  function.callBoxed(stack);

  const std::vector<at::Tensor> results = tensors_in(std::exchange(stack, {}));
  std::vector<at::Tensor> roots;
  std::vector<at::Tensor> seeds;
  for (std::size_t i = 0; i < of_results.size(); ++i) {
    if (!results.at(of_results[i]).requires_grad()) continue;
    roots.push_back(results[of_results[i]]);
    seeds.push_back(given.at(i));
  }
  std::vector<at::Tensor> gradients(variables.size());
  if (!roots.empty()) {
    gradients = torch::autograd::grad(roots, variables, seeds, /*retain_graph=*/false,
                                      /*create_graph=*/false, /*allow_unused=*/true);
  }
  std::vector<std::int64_t> reached;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].defined()) reached.push_back(wanted[i]);
    // Autograd has a kind of zeros that owns no memory.
    if (!gradients[i].defined() || gradients[i]._is_zerotensor())
      gradients[i] = at::zeros_like(variables[i]);
    if (joined) gradients[i] = gradients[i].flatten();
  }
  if (joined) gradients = {at::cat(gradients)};
  for (at::Tensor& gradient : gradients) stack.emplace_back(std::move(gradient));
  return reached;
}

}  // namespace koila
