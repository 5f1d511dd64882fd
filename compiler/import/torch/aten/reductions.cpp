// ATen's reductions, and its operators that work along one dimension.

#include <algorithm>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/compose/indexing.h"
#include "compiler/import/torch/aten/call.h"
#include "compiler/ops/custom_gradient.h"

namespace koila {
namespace {

using R = AtenResult;

/// All of them, where none is named. Only `any` and `all` take an empty list at its word.
Dims reduced_dims(AtenCall& c) {
  const Ints dims = c.integers("dim");
  if (dims.empty() && c.has("dim") && (c.op == "any" || c.op == "all")) return {};
  return dims.empty() || c.x().rank() == 0 ? all_dims(c.x()) : wrap_dims(dims, c.x().rank());
}

Expr finish(AtenCall& c, Expr y) { return c.flag("keepdim") ? y : squeeze(y, reduced_dims(c)); }

/// Integers add up as i64.
Expr summand(AtenCall& c) {
  return cast(c.x(), c.dtype(is_floating(c.x().dtype()) ? c.x().dtype() : DType::i64));
}

R spread(AtenCall& c) {
  const Dims dims = reduced_dims(c);
  Size count = 1;
  for (const int dim : dims) count = count * c.x().size(dim);
  Moments both = count == 0 ? Moments{mean(c.x(), dims), mean(c.x(), dims)} : moments(c.x(), dims);
  if (c.op.starts_with("std") && count != 0) {
    // The mean of equal numbers may be off in its last bit, and the root's slope is huge there.
    const Expr zero = scalar_like(c.x(), 0);
    both.variance = where(eq(amax(c.x(), dims) - amin(c.x(), dims), zero), zero, both.variance);
  }
  const double correction = c.number("correction", c.flag("unbiased", true) ? 1 : 0);
  const Expr n = value_of(c.context, count, DType::f64);
  const Expr freedom = pointwise("relu", {n - correction});
  Expr y = correction == 0 ? both.variance : both.variance * cast(n / freedom, c.x().dtype());
  if (c.op.starts_with("std")) y = root(y);
  if (c.op.ends_with("_mean")) return std::vector{finish(c, y), finish(c, both.mean)};
  return finish(c, y);
}

R max_or_min(AtenCall& c) {
  const bool largest = c.op == "max";
  if (c.has("other"))
    return pointwise(largest ? "maximum" : "minimum", c.promoted({c.at(0), c.get("other")}));
  if (!c.has("dim")) {
    const auto whole = is_floating(c.x().dtype()) ? extreme_or_nan : extreme;
    return finish(c, whole(c.x(), all_dims(c.x()), largest));
  }
  const auto [values, indices] = first_extreme(c.x(), c.dim(), largest);
  return std::vector{finish(c, values), finish(c, indices)};
}

R arg_extreme(AtenCall& c) {
  if (c.has("dim")) return finish(c, first_extreme(c.x(), c.dim(), c.op == "argmax").second);
  const Expr index = first_extreme(flatten(c.x(), 0, c.x().rank()), 0, c.op == "argmax").second;
  return finish(c, reshape(index, Shape(c.x().rank(), 1)));
}

R ordered(AtenCall& c) {
  c.ignore("sorted");
  c.ignore("stable");
  const int dim = c.dim("dim", -1);
  const Expr x = c.x().dtype() == DType::boolean ? cast(c.x(), DType::u8) : c.x();
  const auto [values, indices] = c.op == "topk"
                                     ? topk(x, dim, c.size(c.get("k")), c.flag("largest", true))
                                     : topk(x, dim, x.size(dim), c.flag("descending"));
  if (c.op == "argsort") return indices;
  return std::vector{cast(values, c.x().dtype()), indices};
}

R vector_norm(AtenCall& c) {
  const Dims dims = reduced_dims(c);
  if (c.op == "linalg_norm" && dims.size() > 1 && c.has("ord")) return import_opaque(c);
  return finish(c, norm(summand(c), dims, c.number(c.has("ord") ? "ord" : "p", 2)));
}

R soft(AtenCall& c) {
  const Expr x = cast(c.x(), c.flag("half_to_float") ? DType::f32 : c.dtype(c.x().dtype()));
  if (c.op.ends_with("log_softmax")) return log_softmax(x, c.dim());
  if (c.op != "_safe_softmax") return softmax(x, c.dim());
  return c.context.node("aten::softmax", {x}, {{"dim", Size(c.dim())}, {"zero_masked", true}});
}

}  // namespace

void add_aten_reductions(AtenTable& t) {
  t.add("sum", [](AtenCall& c) -> R {
    if (is_tensor(c.at(0))) return finish(c, sum(summand(c), reduced_dims(c)));
    Size total;
    for (const AtenValue& item : items_of(c.at(0)).items) {
      if (item.as<Size>() == nullptr) fail("only a list of integers can be summed");
      total = total + c.size(item);
    }
    return AtenValue{total};
  });
  t.add("prod", [](AtenCall& c) -> R { return finish(c, product(summand(c), reduced_dims(c))); });
  t.add("mean", [](AtenCall& c) -> R { return finish(c, mean(summand(c), reduced_dims(c))); });
  t.add("amax amin", [](AtenCall& c) -> R {
    return finish(c, extreme(c.x(), reduced_dims(c), c.op == "amax"));
  });
  t.add("any all", [](AtenCall& c) -> R {
    if (!is_tensor(c.at(0))) {
      const auto holds = [&](const AtenValue& item) { return c.truth(item); };
      const std::vector<AtenValue>& items = items_of(c.at(0)).items;
      return AtenValue{c.op == "any" ? std::ranges::any_of(items, holds)
                                     : std::ranges::all_of(items, holds)};
    }
    // A count is right for no elements too.
    const Expr truth = cast(c.x(), DType::boolean);
    const Expr hits = cast(c.op == "any" ? truth : pointwise("logical_not", {truth}), DType::i64);
    const Expr holds = pointwise(c.op == "any" ? "ne" : "eq",
                                 {sum(hits, reduced_dims(c)), value_of(c.context, 0)});
    return finish(c, c.x().dtype() == DType::u8 ? cast(holds, DType::u8) : holds);
  });
  t.add("logsumexp", [](AtenCall& c) -> R {
    return finish(c, log_sum_exp(c.promoted({c.at(0)}, true)[0], reduced_dims(c)));
  });
  t.add_wide("var std var_mean std_mean", spread);
  t.add("max min", max_or_min);
  t.add("argmax argmin", arg_extreme);
  t.add("topk sort argsort", ordered);
  t.add("norm linalg_norm linalg_vector_norm frobenius_norm", vector_norm);
  t.add("cumsum", [](AtenCall& c) -> R { return cumsum(summand(c), c.dim()); });
  t.add("cummax", [](AtenCall& c) -> R {
    return c.context.nodes("aten::cummax", {c.x()}, {{"dim", Size(c.dim())}});
  });
  t.add("cumprod", [](AtenCall& c) -> R { return cumulative_product(summand(c), c.dim()); });
  t.add("softmax _softmax _safe_softmax log_softmax _log_softmax", soft);
  t.add("diff", [](AtenCall& c) -> R {
    if (c.integer("n", 1) == 0) {
      for (const char* name : {"dim", "prepend", "append"}) c.ignore(name);
      return c.x();
    }
    if (c.integer("n", 1) != 1) return import_opaque(c);
    const int dim = c.dim("dim", -1);
    std::vector<Expr> parts{c.x()};
    if (c.has("prepend")) parts.insert(parts.begin(), c.tensor("prepend"));
    if (c.has("append")) parts.push_back(c.tensor("append"));
    const Expr x = cat(parts, dim);
    return pointwise(x.dtype() == DType::boolean ? "ne" : "sub",
                     {slice(x, dim, 1, INT64_MAX), slice(x, dim, 0, -1)});
  });
}

}  // namespace koila
