#pragma once

// One block of attention, by ATen's fused kernels or by its matrix products.

#include <ATen/core/Tensor.h>

#include <array>

#include "runtime/kernels/attention/blocks.h"

namespace koila::attention {

/// Tensors are [samples, heads, group, length, width], and the masks broadcast to the scores.
struct BlockOperands {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor mask;  // additive, in the accumulator's type; undefined for none
  at::Tensor gate;  // only products read it: the others are given no key that it matters for
  bool causal = false;
  double scale = 1;
};

/// A query that sees no key has an output of zeros, and a sum of 0.
struct Partial {
  at::Tensor out;
  at::Tensor peak;
  at::Tensor sum;
};

/// Of the query, the key, the value and the bias.
using Gradients = std::array<at::Tensor, 4>;

/// Products take no `causal`, and a mask in its place.
Partial forward_block(Kernel kernel, const BlockOperands& block);
/// This block's share of the gradients, where `whole` is the result over all the keys.
Gradients backward_block(Kernel kernel, const BlockOperands& block, const Partial& whole,
                         const at::Tensor& out_gradient);

}  // namespace koila::attention
