#pragma once

#include <ATen/ATen.h>

#include <cmath>
#include <vector>

namespace koila {

/// koila::attention's output and statistics, spelled out. `x` are its operands.
inline std::vector<at::Tensor> spelled_attention(const std::vector<at::Tensor>& x, double scale) {
  at::Tensor scores = x[0].matmul(x[1].mT()) * scale;
  for (std::size_t i = 3; i < x.size(); ++i) {
    if (x[i].scalar_type() == at::kBool) scores = scores.where(x[i], 0);
  }
  for (std::size_t i = 3; i < x.size(); ++i) {
    if (x[i].is_floating_point()) scores = scores + x[i];
    if (x[i].scalar_type() != at::kLong) continue;
    scores = scores.masked_fill(x[i] > x[i + 1], -HUGE_VAL);
    ++i;
  }
  const at::Tensor peak = scores.detach().amax(-1, true);
  const at::Tensor sum = (scores.detach() - peak).exp().sum(-1, true).nan_to_num(0);
  return {at::_safe_softmax(scores, -1).matmul(x[2]), at::cat({peak, sum}, -1)};
}

template <class Signature>
std::vector<at::Tensor> attention_reference(const Signature& node,
                                            const std::vector<at::Tensor>& x) {
  return spelled_attention(x, node.template get<double>("scale"));
}

}  // namespace koila
