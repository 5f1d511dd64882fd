#include "runtime/kernels/attention/block_kernels.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>

#include <algorithm>
#include <cmath>

namespace koila::attention {
namespace {

using at::Tensor;

/// The efficient kernel's `custom_mask_type` for a causal mask from the lower right corner.
constexpr std::int64_t kLowerRight = 2;

Tensor widened(const Tensor& x) { return x.to(at::toOpMathType(x.scalar_type())); }

Tensor scores_of(const BlockOperands& block) {
  Tensor scores = widened(block.query).matmul(widened(block.key).mT()).mul_(block.scale);
  if (block.gate.defined()) scores.masked_fill_(block.gate.logical_not(), 0);
  if (block.mask.defined()) scores.add_(block.mask);
  return scores;
}

Partial forward_by_products(const BlockOperands& block) {
  Tensor weights = scores_of(block);
  const Tensor peak = weights.amax(-1, true);
  const Tensor sum = weights.sub_(peak.masked_fill(peak.isneginf(), 0)).exp_().sum(-1, true);
  return {weights.matmul(widened(block.value)).div_(sum).masked_fill_(sum.eq(0), 0), peak, sum};
}

Gradients backward_by_products(const BlockOperands& block, const Partial& whole,
                               const Tensor& out_gradient) {
  const Tensor blind = whole.sum.eq(0);
  const Tensor weights =
      scores_of(block).sub_(whole.peak).exp_().div_(whole.sum).masked_fill_(blind, 0);
  const Tensor given = widened(out_gradient).masked_fill(blind, 0);
  const Tensor mean = given.mul(whole.out).sum(-1, true).masked_fill_(blind, 0);
  const Tensor by_bias = given.matmul(widened(block.value).mT()).sub_(mean).mul_(weights);
  const Tensor slopes =
      block.gate.defined() ? by_bias.masked_fill(block.gate.logical_not(), 0) : by_bias;
  return {slopes.matmul(widened(block.key)).mul_(block.scale),
          slopes.mT().matmul(widened(block.query)).sum(2, true).mul_(block.scale),
          weights.mT().matmul(given).sum(2, true), by_bias};
}

/// As the fused kernels take it: [samples, length, heads, width], with rows aligned to 16 bytes.
Tensor by_position(const Tensor& x) {
  const Tensor turned = x.flatten(1, 2).transpose(1, 2);
  const auto aligned = [&](std::int64_t offset) { return offset * x.element_size() % 16 == 0; };
  const bool fits = reinterpret_cast<std::uintptr_t>(turned.const_data_ptr()) % 16 == 0 &&
                    std::ranges::all_of(turned.strides().slice(0, 3), aligned);
  return fits ? turned : turned.clone(at::MemoryFormat::Contiguous);
}

Tensor by_head(const Tensor& x, std::int64_t heads) {
  return x.transpose(1, 2).unflatten(1, {heads, -1});
}

/// The operands of either fused kernel.
struct Fused {
  Fused(Kernel kernel, const BlockOperands& block)
      : heads(block.query.size(1)), queries(block.query.size(3)), keys(block.key.size(3)) {
    // Only the flash kernel shares a head of keys among a group.
    const auto shared = [&](const Tensor& x) {
      return kernel == Kernel::flash ? x : x.expand({-1, -1, block.query.size(2), -1, -1});
    };
    query = by_position(block.query);
    key = by_position(shared(block.key));
    value = by_position(shared(block.value));
    if (!block.mask.defined()) return;
    std::vector<std::int64_t> shape = block.mask.sizes().vec();
    if (shape[1] * shape[2] > 1) std::ranges::copy(block.query.sizes().slice(1, 2), &shape[1]);
    shape[4] = (keys + 15) / 16 * 16;
    bias = query.new_empty(shape)
               .narrow(4, 0, keys)
               .copy_(block.mask)
               .flatten(1, 2)
               .expand({query.size(0), query.size(2), queries, keys});
  }

  std::int64_t heads;
  std::int64_t queries;
  std::int64_t keys;
  Tensor query;
  Tensor key;
  Tensor value;
  std::optional<Tensor> bias;
};

}  // namespace

Partial forward_block(Kernel kernel, const BlockOperands& block) {
  if (kernel == Kernel::products) return forward_by_products(block);
  const Fused x(kernel, block);
  Tensor out;
  Tensor log_sum;
  using std::ignore;
  if (kernel == Kernel::flash) {
    std::tie(out, log_sum, ignore, ignore, ignore) = at::_flash_attention_forward(
        x.query, x.key, x.value, {}, {}, x.queries, x.keys, 0, block.causal, false, block.scale);
  } else {
    std::tie(out, log_sum, ignore, ignore, ignore, ignore) =
        at::_efficient_attention_forward(x.query, x.key, x.value, x.bias, {}, {}, {}, {}, 0,
                                         block.causal ? kLowerRight : 0, true, block.scale);
  }
  Tensor peak = log_sum.narrow(2, 0, x.queries).unflatten(1, {x.heads, -1}).unsqueeze(-1);
  Tensor sum = peak.new_ones(peak.sizes());
  if (x.bias) {  // the kernel gives such a query a log-sum-exp of 0
    const Tensor blind = block.mask.amax(-1, true).isneginf();
    peak.masked_fill_(blind, -HUGE_VAL);
    sum.masked_fill_(blind, 0);
  }
  return {by_head(out, x.heads), peak, sum};
}

Gradients backward_block(Kernel kernel, const BlockOperands& block, const Partial& whole,
                         const Tensor& out_gradient) {
  if (kernel == Kernel::products) return backward_by_products(block, whole, out_gradient);
  const Fused x(kernel, block);
  const auto seeing = [&](const Tensor& rows) {
    return x.bias ? rows.masked_fill(whole.sum.eq(0), 0) : rows;
  };
  // The efficient kernel is not told the output's strides.
  const Tensor out = by_position(seeing(whole.out)).contiguous();
  const Tensor given = by_position(seeing(out_gradient));
  Tensor log_sum = seeing(whole.sum.log().add_(whole.peak)).squeeze(-1).flatten(1, 2).contiguous();
  Gradients all;
  if (kernel == Kernel::flash) {
    const Tensor state = out.new_empty({2}, at::kUInt64);  // of dropout, which is off
    std::tie(all[0], all[1], all[2]) = at::_flash_attention_backward(
        given, x.query, x.key, x.value, out, log_sum, {}, {}, x.queries, x.keys, 0, block.causal,
        state, state, block.scale);
  } else {
    const Tensor padded =
        log_sum.new_full({log_sum.size(0), log_sum.size(1), (x.queries + 31) / 32 * 32}, HUGE_VAL);
    padded.narrow(2, 0, x.queries).copy_(log_sum);
    const Tensor state = out.new_empty({}, at::kLong);
    std::tie(all[0], all[1], all[2], std::ignore) = at::_efficient_attention_backward(
        given, x.query, x.key, x.value, x.bias, out, {}, {}, x.queries, x.keys, padded, 0, state,
        state, block.causal ? kLowerRight : 0, false, block.scale);
  }
  for (std::size_t i = 0; i < 3; ++i) {
    all[i] = by_head(all[i], x.heads);
    if (i > 0 && all[i].size(2) > 1) all[i] = all[i].sum(2, true, at::kFloat);
  }
  return all;
}

}  // namespace koila::attention
