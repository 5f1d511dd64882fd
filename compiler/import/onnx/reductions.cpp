// ONNX's reductions, and its operators that work along one axis.

#include "compiler/import/compose/formulas.h"
#include "compiler/import/compose/indexing.h"
#include "compiler/import/onnx/call.h"

namespace koila {
namespace {

/// Integers go through f64 where the formula leaves them.
Expr in_reals(Expr x, const std::function<Expr(Expr)>& formula) {
  return is_floating(x.dtype()) ? formula(x) : cast(formula(cast(x, DType::f64)), x.dtype());
}

Expr reduced(const std::string& op, Expr x, const Dims& dims) {
  if (op == "ReduceSum") return sum(x, dims);
  if (op == "ReduceMean") return mean(x, dims);
  if (op == "ReduceMax" || op == "ReduceMin") return extreme(x, dims, op == "ReduceMax");
  if (op == "ReduceProd") return product(x, dims);
  if (op == "ReduceL1") return norm(x, dims, 1);
  if (op == "ReduceSumSquare") return sum(x * x, dims);
  if (op == "ReduceL2") return in_reals(x, [&](Expr real) { return norm(real, dims, 2); });
  if (op == "ReduceLogSum") return in_reals(x, [&](Expr real) { return log(sum(real, dims)); });
  return in_reals(x, [&](Expr real) { return log_sum_exp(real, dims); });
}

Results reduce(OnnxCall& c) {
  const Expr x = c.input();
  Dims dims = wrap_dims(c.fixed_list("axes", 1).value_or(Ints()), x.rank());
  if (!c.flag("noop_with_empty_axes") && dims.empty()) dims = all_dims(x);
  if (c.node.op == "ReduceMean") c.context.pools_batch();
  const bool picks_one =
      c.node.repair.picks_one && (c.node.op == "ReduceMax" || c.node.op == "ReduceMin");
  const Expr y = picks_one && dims.size() == 1
                     ? first_extreme(x, dims[0], c.node.op == "ReduceMax").first
                     : reduced(c.node.op, x, dims);
  return c.flag("keepdims", true) ? y : squeeze(y, dims);
}

Results arg_extreme(OnnxCall& c) {
  const Expr x = c.input();
  const int dim = c.axis(0, x.rank());
  const bool last = c.flag("select_last_index");
  Expr index = first_extreme(last ? flip(x, dim) : x, dim, c.node.op == "ArgMax").second;
  if (last) index = value_of(c.context, x.size(dim) - 1) - index;
  return c.flag("keepdims", true) ? index : squeeze(index, dim);
}

Results top(OnnxCall& c) {
  c.ignore("sorted");  // any order will do where it is 0
  const Size k = c.has(1) ? c.context.size(c.input(1)) : Size(c.get<std::int64_t>("k"));
  const auto [values, indices] =
      topk(c.input(), c.axis(-1, c.input().rank()), k, c.flag("largest", true));
  return std::vector{values, indices};
}

Results cumulative(OnnxCall& c) {
  Expr x = c.input();
  const int dim = wrap_dim(fixed(c.context, c.context.size(c.input(1))), x.rank());
  const bool adds = c.node.op == "CumSum";
  const bool reverse = c.flag("reverse");
  if (reverse) x = flip(x, dim);
  if (c.flag("exclusive")) x = narrow(pad(x, dim, 1, 0, adds ? 0 : 1), dim, 0, x.size(dim));
  x = adds ? cumsum(x, dim) : cumulative_product(x, dim);
  return reverse ? flip(x, dim) : x;
}

Results soft(OnnxCall& c) {
  const int dim = c.axis(c.opset < 13 ? 1 : -1, c.input().rank());
  // Before opset 13, these work over all the axes from `axis` on.
  const Expr x = c.opset < 13 ? flatten(c.input(), dim, c.input().rank()) : c.input();
  if (c.node.op == "Hardmax") {
    const Expr first = eq(positions(x, dim), topk(x, dim, 1, true).second);
    return reshape(cast(first, x.dtype()), c.input().shape());
  }
  return reshape(c.node.op == "Softmax" ? softmax(x, dim) : log_softmax(x, dim), c.input().shape());
}

Results lp_normalization(OnnxCall& c) {
  const Expr x = c.input();
  const Expr length = norm(x, {c.axis(-1, x.rank())}, static_cast<double>(c.integer("p", 2)));
  return x / where(eq(length, scalar_like(x, 0)), scalar_like(x, 1), length);
}

}  // namespace

void add_onnx_reductions(OnnxTable& t) {
  for (const char* op : {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax",
                         "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"}) {
    t[op] = reduce;
  }
  t.insert({{"ArgMax", arg_extreme},
            {"ArgMin", arg_extreme},
            {"TopK", top},
            {"CumSum", cumulative},
            {"CumProd", cumulative},
            {"Softmax", soft},
            {"LogSoftmax", soft},
            {"Hardmax", soft},
            {"LpNormalization", lp_normalization}});
}

}  // namespace koila
