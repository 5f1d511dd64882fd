#include "runtime/kernels/attention/aten_attention.h"

#include <ATen/OpMathType.h>

#include <algorithm>
#include <cmath>

#include "runtime/cost/attention_scratch.h"
#include "runtime/kernels/tensor_types.h"

namespace koila::attention {
namespace {

using at::Tensor;

/// With no more scores to a head, masking them all costs less than waiting to read the limits.
constexpr std::int64_t kFewScores = 256 * 256;
/// The fused kernels keep only a log-sum-exp, which has too few digits left below this.
constexpr double kLowestPeak = kGatedBias / 10;

Tensor part_of(const Tensor& x, std::int64_t dim, Range range) {
  return x.narrow(dim, range.first, range.size());
}

Tensor rows_of(const Tensor& x, const Block& block, Range rows) {
  return part_of(x.size(0) == 1 ? x : part_of(x, 0, block.samples), 3, rows);
}

Tensor scores_of(const Tensor& x, const Block& block) {
  return x.defined() ? part_of(rows_of(x, block, block.queries), 4, block.keys) : x;
}

Tensor mask_of(const Tensors& all, const Block& block) {
  Tensor mask = scores_of(all.bias, block);
  Tensor hidden;
  for (const auto& [keys, queries] : all.limits) {
    const Tensor own =
        part_of(part_of(keys, 0, block.samples), 1, block.keys)
            .unsqueeze(1)
            .gt(part_of(part_of(queries, 0, block.samples), 1, block.queries).unsqueeze(2));
    hidden = hidden.defined() ? hidden.logical_or_(own) : own;
  }
  if (!hidden.defined()) return mask;
  if (!mask.defined()) mask = all.statistics.new_zeros({});
  return mask.masked_fill(hidden.unsqueeze(1).unsqueeze(1), -HUGE_VAL);
}

bool is_too_low(const Tensor& peaks) {
  return peaks.lt(kLowestPeak).logical_and_(peaks.gt(-HUGE_VAL)).any().item<bool>();
}

/// The fused kernels take a mask in the query's type, which may be too short for a large bias.
bool loses_digits(const BlockOperands& block) {
  if (block.query.element_size() != 2) return false;
  const Tensor error = block.mask.to(block.query.dtype()).to(at::kFloat).sub_(block.mask).abs_();
  return error.masked_fill_(block.mask.le(kGatedBias / 2), 0).gt(1.0 / 64).any().item<bool>();
}

std::int64_t most_scores(const Tensors& all) {
  return all.query.is_cpu() ? kCpuBlockScores : kCudaBlockScores;
}

std::vector<Block> blocks_of(const Tensors& all) {
  const std::int64_t heads = all.query.size(1) * all.query.size(2);
  const std::int64_t queries = all.query.size(3);
  const std::int64_t keys = all.key.size(3);
  const bool unread = !all.limits.empty() && queries * keys <= kFewScores;
  std::vector<std::pair<Tensor, Tensor>> on_host;
  for (std::size_t i = 0; !unread && i < all.limits.size(); ++i)
    on_host.emplace_back(all.limits[i].first.cpu(), all.limits[i].second.cpu());
  const bool by_head = all.bias.defined() && all.bias.size(1) * all.bias.size(2) > 1;
  return blocks_of({.samples = all.query.size(0),
                    .heads = heads,
                    .queries = queries,
                    .keys = keys,
                    .mask_heads = by_head ? heads : 1,
                    .most_scores = most_scores(all),
                    .always_masked = unread || all.bias.defined()},
                   KeyRanges(limits_of(on_host), all.query.size(0), queries, keys));
}

BlockOperands operands_of(const Tensors& all, const Block& block) {
  return {.query = rows_of(all.query, block, block.queries),
          .key = rows_of(all.key, block, block.keys),
          .value = rows_of(all.value, block, block.keys),
          .mask = block.pattern == Pattern::masked ? mask_of(all, block) : Tensor(),
          .gate = scores_of(all.gate, block),
          .causal = block.pattern == Pattern::causal,
          .scale = all.scale};
}

/// Calls visit(kernel, block, operands) for the block, or for parts of it that products can hold.
template <class Visit>
void run_block(const Tensors& all, Block block, Conditions conditions, const Visit& visit) {
  conditions.pattern = block.pattern;
  if (const Kernel kernel = kernel_for(conditions); kernel != Kernel::products) {
    const BlockOperands operands = operands_of(all, block);
    const auto peaks = [&] {
      return conditions.backward ? rows_of(all.statistics, block, block.queries).select(4, 0)
                                 : operands.mask.amax(-1);
    };
    if (!all.bias.defined() || !(is_too_low(peaks()) || loses_digits(operands)))
      return visit(kernel, block, operands);
  }
  if (block.pattern == Pattern::causal) block.pattern = Pattern::masked;
  const std::int64_t per_query =
      block.samples.size() * all.query.size(1) * all.query.size(2) * block.keys.size();
  const std::int64_t step = std::max<std::int64_t>(most_scores(all) / per_query, 1);
  const Range queries = block.queries;
  for (std::int64_t first = queries.first; first < queries.last; first += step) {
    block.queries = {first, std::min(first + step, queries.last)};
    visit(Kernel::products, block, operands_of(all, block));
  }
}

Conditions conditions_of(const Tensors& all, int capability) {
  // The fused kernels have a row of their grid for each head.
  if (all.query.size(1) * all.query.size(2) > UINT16_MAX) capability = 0;
  return {capability, dtype_of(all.query.scalar_type()), all.key.size(4), all.value.size(4)};
}

Partial rows_of(const Partial& whole, const Block& block) {
  const auto rows = [&](const Tensor& x) { return rows_of(x, block, block.queries); };
  return {rows(whole.out), rows(whole.peak), rows(whole.sum)};
}

Tensor to_opmath(const Tensor& x) { return x.to(at::toOpMathType(x.scalar_type())); }

}  // namespace

Array array_of(const Tensor& tensor) {
  return {tensor.data_ptr(), dtype_of(tensor.scalar_type()),
          DimVector(tensor.sizes().begin(), tensor.sizes().end()),
          DimVector(tensor.strides().begin(), tensor.strides().end())};
}

std::vector<Limit> limits_of(const std::vector<std::pair<Tensor, Tensor>>& on_host) {
  std::vector<Limit> limits;
  limits.reserve(on_host.size());
  for (const auto& [keys, queries] : on_host) limits.push_back({array_of(keys), array_of(queries)});
  return limits;
}

Partial partial_of(const Tensor& out, const Tensor& statistics) {
  return {out, statistics.narrow(4, 0, 1), statistics.narrow(4, 1, 1)};
}

void merge(const Partial& total, const Partial& part) {
  const auto highest = [](const Partial& x) { return x.peak.masked_fill(x.sum.eq(0), -HUGE_VAL); };
  const Tensor peak = highest(total).maximum(highest(part));
  const auto share = [&](const Partial& x) {
    return x.peak.sub(peak).exp_().mul_(x.sum).masked_fill_(x.sum.eq(0), 0);
  };
  const Tensor old = share(total);
  const Tensor added = share(part);
  const Tensor sum = old.add(added);
  const Tensor addend = part.out.to(total.out.dtype(), false, true).masked_fill_(part.sum.eq(0), 0);
  total.out.masked_fill_(total.sum.eq(0), 0).mul_(old.div_(sum)).addcmul_(addend, added.div_(sum));
  total.peak.copy_(peak);
  total.sum.copy_(sum);
}

void forward_in_blocks(const Tensors& all, int capability) {
  const std::vector<Block> blocks = blocks_of(all);
  const bool merges = !std::ranges::all_of(blocks, &Block::first);
  const Partial whole = partial_of(merges ? to_opmath(all.out) : all.out, all.statistics);
  for (const Block& block : blocks) {
    if (block.keys.size() == 0) {
      const Partial rows = rows_of(whole, block);
      rows.out.zero_();
      rows.peak.fill_(-HUGE_VAL);
      rows.sum.zero_();
      continue;
    }
    run_block(all, block, conditions_of(all, capability),
              [&](Kernel kernel, const Block& own, const BlockOperands& operands) {
                const Partial rows = rows_of(whole, own);
                const Partial part = forward_block(kernel, operands);
                if (!own.first) return merge(rows, part);
                rows.out.copy_(part.out);
                rows.peak.copy_(part.peak);
                rows.sum.copy_(part.sum);
              });
  }
  if (merges) all.out.copy_(whole.out.masked_fill_(whole.sum.eq(0), 0));
}

void backward_in_blocks(const Tensors& all, const Tensor& out_gradient, const Gradients& gradients,
                        int capability) {
  std::vector<Block> blocks = blocks_of(all);
  std::erase_if(blocks, [](const Block& block) { return block.keys.size() == 0; });
  // Sums over several blocks are rounded to 16 bits only once.
  const auto shares_samples = [](const Block& a, const Block& b) { return a.samples == b.samples; };
  bool sums = std::ranges::adjacent_find(blocks, shares_samples) != blocks.end();
  Conditions conditions = conditions_of(all, capability);
  conditions.backward = true;
  conditions.bias_gradient = gradients[3].defined();
  sums = sums || all.bias.defined() || kernel_for(conditions) == Kernel::products;
  Gradients totals = gradients;
  for (Tensor& total : totals) total = sums && total.defined() ? to_opmath(total) : total;

  const Partial whole = partial_of(all.out, all.statistics);
  for (const Block& block : blocks) {
    run_block(all, block, conditions,
              [&](Kernel kernel, const Block& own, const BlockOperands& operands) {
                const Gradients parts = backward_block(kernel, operands, rows_of(whole, own),
                                                       rows_of(out_gradient, own, own.queries));
                for (std::size_t i = 0; i < 3; ++i) {
                  if (totals[i].defined())
                    rows_of(totals[i], own, i == 0 ? own.queries : own.keys).add_(parts[i]);
                }
                if (totals[3].defined()) scores_of(totals[3], own).add_(parts[3]);
              });
  }
  for (std::size_t i = 0; i < totals.size(); ++i) {
    if (!totals[i].is_same(gradients[i])) gradients[i].copy_(totals[i]);
  }
}

}  // namespace koila::attention
