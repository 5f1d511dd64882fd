// The operators that only a recording has. A recording has PyTorch's backward pass too, so most
// need no gradient.

#include <algorithm>
#include <cmath>

#include "compiler/import/compose/indexing.h"
#include "compiler/import/torch/aten/call.h"
#include "compiler/ir/operator.h"
#include "compiler/ops/pullback.h"

namespace koila {
namespace {

/// For each of `count` rows, how many groups end before it.
Expr groups_of_rows(Expr ends, const Size& count) {
  const Expr past = le(cast(ends, DType::i64), unsqueeze(arange(*ends.builder, count), 1));
  return squeeze(sum(cast(past, DType::i64), {1}), 1);
}

/// `offs` divides the matrix's rows or columns, and between two matrices, their common dimension.
AtenResult grouped_product(AtenCall& c) {
  c.ignore("out_dtype");  // which can only be the operands'
  const Expr a = c.x();
  const Expr b = c.tensor("mat2");
  if (!c.has("offs")) return matmul(a, b);
  const Expr ends = c.tensor("offs");
  const auto flipped = [](Expr x) { return transpose(x, -1, -2); };
  if (a.rank() == b.rank()) {
    return c.context.node("koila::grouped_outer", {flipped(a), b, groups_of_rows(ends, b.size(0))},
                          {{"groups", ends.size(0)}});
  }
  const auto by_rows = [&](Expr rows, Expr stack) {
    c.context.require_equal(ends.size(0), stack.size(0));
    return c.context.node("koila::grouped_matmul",
                          {rows, stack, groups_of_rows(ends, rows.size(0))});
  };
  return a.rank() == 2 ? by_rows(a, b) : flipped(by_rows(flipped(b), flipped(a)));
}

AtenResult scatter_reduce(AtenCall& c) {
  const Expr x = widened(c.x());
  const Expr index = cast(c.tensor("index"), DType::i64);
  const Expr source = widened(c.tensor("src"));
  const std::string how = c.text("reduce", "");
  const auto aligned = [&](int dim) { return dim == c.dim() || x.size(dim) == index.size(dim); };
  if (how == "prod" || !is_floating(x.dtype()) || x.rank() == 0 ||
      index.shape() != source.shape() || !std::ranges::all_of(all_dims(x), aligned)) {
    c.op = "scatter_reduce";
    return import_opaque(c);
  }
  const bool with_self = c.flag("include_self", true);
  const auto counted = [&](const Shape& shape, double value) {
    return full(c.context, shape, DType::i64, value);
  };
  const Expr hits =
      scatter_add(counted(x.shape(), with_self ? 1 : 0), c.dim(), index, counted(index.shape(), 1));
  Expr y;
  if (how == "amax" || how == "amin") {
    const Expr worst = full(c.context, x.shape(), x.dtype(), how == "amax" ? -HUGE_VAL : HUGE_VAL);
    y = c.context.node("koila::scatter_" + how, {source, index, with_self ? x : worst},
                       {{"dim", Size(c.dim())}});
  } else {
    y = scatter_add(with_self ? x : zeros_like(x), c.dim(), index, source);
    if (how == "mean") y = y / cast(hits, y.dtype());
  }
  return cast(with_self ? y : where(cast(hits, DType::boolean), y, x), c.x().dtype());
}

/// A mask as one of rows: it is the same for each `width` elements in turn.
struct RowMask {
  Expr mask;
  Expr places;  // of each true row among those, and 0 for the others
  Size width;
};

/// `source` is the number of elements that the true rows come from.
RowMask row_mask(AtenCall& c, const Shape& shape, const Size& source) {
  Expr mask = c.tensor("mask");
  if (const Node* node = c.context.producer_of(mask); node && node->op->is(Builtin::expand))
    mask = c.context[node->operands[0]];
  const int rank = static_cast<int>(shape.size());
  mask = with_rank(mask, rank);
  int first = rank;
  const auto width = [&](int from) { return product(part_of(shape, from, rank)); };
  while (first > 0 && mask.size(first - 1) == 1 && divide_exactly(source, width(first - 1)))
    --first;
  Shape rows = part_of(shape, 0, first);
  mask = broadcast_to(reshape(mask, part_of(mask.shape(), 0, first)), rows);
  if (rows.empty()) mask = unsqueeze(mask, 0);

  // Counted within runs and then across them, so that only the second count is whole.
  constexpr std::int64_t kShortestRun = 256;
  Expr runs = mask;
  while (runs.rank() > 2 && c.context.hint(runs.size(-1)) < kShortestRun)
    runs = flatten(runs, runs.rank() - 2, runs.rank());
  const Expr ones = cast(runs, DType::i64);
  const Expr totals = sum(ones, {ones.rank() - 1});
  const Expr before =
      reshape(cumsum(flatten(totals, 0, totals.rank()), 0), totals.shape()) - totals;
  const Expr places = where(runs, before + cumsum(ones, -1) - 1.0, scalar_like(ones, 0));
  rows.resize(rank, 1);
  return {reshape(mask, rows), flatten(places, 0, places.rank()), width(first)};
}

AtenResult masked_scatter(AtenCall& c) {
  const Shape shape = broadcast_shapes(c.context, c.x().shape(), c.tensor("mask").shape());
  const Expr source = c.tensor("source");
  const Size elements = product(source.shape());
  if (elements == 0) fail("its source is empty");
  const auto [mask, places, width] = row_mask(c, shape, elements);
  const Expr rows = reshape(source, {divide_exactly(elements, width).value(), width});
  return where(mask, reshape(take(rows, 0, places), shape), c.x());
}

AtenResult masked_scatter_backward(AtenCall& c) {
  const Expr given = c.x();
  const Shape shape = c.sizes("sizes");
  if (product(shape) == 0) return full(c.context, shape, given.dtype(), 0.0);
  const auto [mask, places, width] = row_mask(c, given.shape(), product(shape));
  const Expr rows = reshape(where(mask, given, scalar_like(given, 0)), {places.size(0), width});
  const Expr zeros =
      full(c.context, {divide_exactly(product(shape), width).value(), width}, given.dtype(), 0.0);
  return reshape(scatter_add(zeros, 0, expand(unsqueeze(places, 1), rows.shape()), rows), shape);
}

/// An ATen function that is left to LibTorch, with `splits` as for `opaque`.
AtenResult split_opaque(AtenCall& c) {
  std::vector<Ints> splits;
  for (const AtenValue& split : items_of(c.get("splits")).items) {
    splits.emplace_back();
    for (const AtenValue& dim : items_of(split).items)
      splits.back().push_back(fixed(c.context, c.size(dim)));
  }
  c.op = c.text("function", "");
  std::erase_if(c.arguments, [](const AtenArgument& argument) {
    return argument.name == "function" || argument.name == "splits";
  });
  return import_opaque(c, splits);
}

}  // namespace

void add_aten_recorded(AtenTable& t) {
  t.add("koila::grouped_mm", grouped_product);
  t.add("koila::scatter_reduce", scatter_reduce);
  t.add("koila::masked_scatter", masked_scatter);
  t.add("koila::masked_scatter_backward", masked_scatter_backward);
  t.add("koila::opaque", split_opaque);
  t.add("koila::ctc_loss", [](AtenCall& c) -> AtenResult {
    return c.context.node(
        "koila::ctc_loss",
        {c.x(), c.tensor("targets"), c.tensor("input_lengths"), c.tensor("target_lengths")},
        {{"blank", Size(c.integer("blank"))}, {"zero_infinity", c.flag("zero_infinity")}});
  });
  // PyTorch has already told the user's code this result's type.
  t.add("koila::expect", [](AtenCall& c) -> AtenResult {
    const Shape recorded = c.sizes("size");
    const auto agree = [&](const Size& a, const Size& b) { return c.context.hint(a) == b; };
    if (!std::ranges::equal(c.x().shape(), recorded, agree))
      fail("it gives ", c.x().type(), " where PyTorch has ", recorded);
    return cast(c.x(), c.dtype(c.x().dtype()));
  });
  t.add("koila::variable",
        [](AtenCall& c) -> AtenResult { return variable(c.x(), c.integer("position")); });
  t.add("koila::pullback", [](AtenCall& c) -> AtenResult {
    return pullback(c.tensors(c.get("results")), c.tensors(c.get("gradients")),
                    c.tensors(c.get("variables")));
  });
}

}  // namespace koila
