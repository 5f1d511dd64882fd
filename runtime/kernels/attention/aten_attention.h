#pragma once

// Attention on any device, as blocks that ATen computes.

#include <optional>
#include <utility>
#include <vector>

#include "runtime/kernels/attention/block_kernels.h"

namespace koila::attention {

/// As compiler/ops/attention.h describes them. The masks are expanded along the queries and the
/// keys, and the limits along the samples too. No tensor is empty.
struct Tensors {
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  at::Tensor out;
  at::Tensor statistics;
  at::Tensor bias;
  at::Tensor gate;
  std::vector<std::pair<at::Tensor, at::Tensor>> limits;  // [samples, keys], [samples, queries]
  double scale = 1;
};

Array array_of(const at::Tensor& tensor);
std::vector<Limit> limits_of(const std::vector<std::pair<at::Tensor, at::Tensor>>& on_host);

/// `capability` is as in Conditions. A query that sees no key gets zeros.
void forward_in_blocks(const Tensors& all, int capability);

/// Adds to those of the gradients that are defined.
void backward_in_blocks(const Tensors& all, const at::Tensor& out_gradient,
                        const Gradients& gradients, int capability);

Partial partial_of(const at::Tensor& out, const at::Tensor& statistics);

/// Makes `total` the result over its own keys and those of `part`. A row with a sum of 0 may hold
/// anything, and is NaN afterwards if its sum is still 0.
void merge(const Partial& total, const Partial& part);

}  // namespace koila::attention
