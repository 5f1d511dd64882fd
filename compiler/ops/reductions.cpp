#include <algorithm>

#include "compiler/ops/collectives.h"
#include "compiler/ops/custom_gradient.h"
#include "compiler/ops/families.h"
#include "compiler/ops/math.h"
#include "runtime/cost/scratch.h"

namespace koila {
namespace {

Type reduced_type(const Typing& s) {
  s.operands(1, 1);
  Type type = s.in(0);
  for (const int dim : s.dims()) type.shape[dim] = 1;
  return type;
}

Factors reduction_factors(const Signature& s) {
  Factors factors = s.parallel(s.in(0).shape);
  for (const int dim : s.dims()) {
    factors.factors[dim].kind = Factor::Kind::reduce;
    for (DimFactors& result : factors.results) result[dim].clear();
  }
  return factors;
}

Size count_of(Expr x, const Dims& dims) {
  Size count = 1;
  for (const int dim : dims) count = count * x.size(dim);
  return count;
}

/// Sorted, and without dimensions of size 1.
Dims effective(Expr x, const Dims& dims) {
  Dims kept;
  for (const int dim : dims) {
    if (x.size(dim) != 1) kept.push_back(wrap_dim(dim, x.rank()));
  }
  std::ranges::sort(kept);
  return kept;
}

Expr reduce(std::string_view op, Expr x, const Dims& dims, Attributes attributes = {}) {
  const Dims kept = effective(x, dims);
  attributes["dims"] = shape_of(kept);
  return kept.empty() ? x : x.builder->node(op, {x}, std::move(attributes));
}

/// As in PyTorch, all the elements that reach the extreme share its gradient. With the attribute
/// "or_nan", so do NaNs.
Gradients extreme_gradient(const Backward& b) {
  const Expr reached = b.x().builder->node(
      "koila::extremes", {b.x()},
      {{"dims", b.get<Shape>("dims")}, {"largest", b.node().op->combiner == Sink::max}});
  const Expr hit = cast(
      b.flag("or_nan") ? pointwise("logical_or", {reached, pointwise("isnan", {b.x()})}) : reached,
      accumulator_type(b.x().dtype()));
  return {cast(hit * (cast(b.grad(), hit.dtype()) / sum(hit, b.dims())), b.x().dtype())};
}

std::vector<Sample> reduction_samples() {
  return {{{f32({3, 4, 5})}, {{"dims", Shape{0, 2}}}}, {{f32({3, 4})}, {{"dims", Shape{1}}}}};
}

void define_reduction(OperatorTable& table, std::string name, Sink combiner,
                      Gradients (*gradient)(const Backward&)) {
  define(table, {.name = std::move(name),
                 .types = [](const Typing& s) { return std::vector{reduced_type(s)}; },
                 .factors = reduction_factors,
                 .gradient = gradient,
                 .combiner = combiner,
                 .builtin = Builtin::reduce,
                 .selects = combiner != Sink::sum,
                 .samples = reduction_samples()});
}

Gradients moments_gradient(const Backward& b) {
  const Expr x = cast(b.x(), b.y().dtype());
  const Expr count = scalar_like(x, count_of(x, b.dims()));
  const Expr shift = b.grad(0) / count;
  const Expr slope = b.grad(1) * 2.0 / count;
  const Expr gradient = b.has_grad(1) ? (x - b.y(0)) * slope + shift : expand(shift, x.shape());
  return {cast(gradient, b.x().dtype())};
}

/// In two rounds, since squares that are taken around zero lose a small variance.
std::vector<Expr> moments_of_ranks(const Signature& /*node*/, const RankMerge& m) {
  const Expr weight = scalar_like(m.parts[0], m.share) / scalar_like(m.parts[0], m.whole);
  const auto average = [&](Expr x) {
    return m.collectives->sum(
        where(is_positive(*x.builder, m.share), x * weight, scalar_like(x, 0.0)));
  };
  const Expr mean = average(m.parts[0]);
  const Expr away = m.parts[0] - mean;
  return {mean, average(m.parts[1] + away * away)};
}

void define_moments(OperatorTable& table) {
  define(table, {.name = "koila::moments",
                 .types =
                     [](const Typing& s) {
                       const Type type{accumulator_type(s.floating({0})), reduced_type(s).shape};
                       return std::vector{type, type};
                     },
                 .factors = reduction_factors,
                 .gradient = moments_gradient,
                 .merge =
                     [](const Signature&, const Merge& m) {
                       m.totals[0].builder->nodes(
                           "koila::merge_moments",
                           {m.totals[0], m.totals[1], m.parts[0], m.parts[1]},
                           {{"seen", m.seen}, {"added", m.added}});
                     },
                 .merge_ranks = moments_of_ranks,
                 .lower =
                     [](Lowering& l) {
                       const View x = l.operand(0);
                       const Order order = row_major(x.shape.size());
                       l.call("koila::moments", {l.result(0, order), l.result(1, order), x},
                              moments_scratch(x.shape, l.out().shape));
                     },
                 .samples = reduction_samples()});
  define_merger(table, "koila::merge_moments", [](Lowering& l) {
    l.call("koila::merge_moments", {l.operand(0), l.operand(1), l.operand(2), l.operand(3),
                                    l.get<Size>("seen"), l.get<Size>("added")});
  });
}

/// Where x reaches its extreme. It finds that extreme for itself, since x may have been recomputed
/// since the forward pass, and then differs in its last bits.
void define_extremes(OperatorTable& table) {
  define(table, {.name = "koila::extremes",
                 .types =
                     [](const Typing& s) {
                       reduced_type(s);
                       return std::vector<Type>{{DType::boolean, s.in(0).shape}};
                     },
                 .factors = [](const Signature& s) { return s.parallel(s.in(0).shape, s.dims()); },
                 .whole = "looks for the extreme along it",
                 .decompose =
                     [](const Signature& s, Builder&, const std::vector<Expr>& x) {
                       return eq(x[0], s.get<bool>("largest") ? amax(x[0], s.dims())
                                                              : amin(x[0], s.dims()));
                     },
                 .indivisible = true,
                 .samples = {{{f32({3, 4, 5})}, {{"dims", Shape{1}}, {"largest", true}}}}});
}

/// The one operator whose result depends on the chunks, which is what ghost statistics ask for.
void define_chunk_mean(OperatorTable& table) {
  define(table, {.name = "koila::chunk_mean",
                 .types =
                     [](const Typing& s) {
                       s.operands(1, 1);
                       wrap_dim(0, s.rank());
                       return std::vector<Type>{{s.floating({0}), s.in(0).shape}};
                     },
                 .factors = [](const Signature& s) { return s.parallel(s.out().shape); },
                 .gradient =
                     [](const Backward& b) {
                       return Gradients{b.x().builder->node("koila::chunk_mean", {b.grad()})};
                     },
                 .decompose =
                     [](const Signature&, Builder&, const std::vector<Expr>& x) {
                       return expand(mean(x[0], {0}), x[0].shape());
                     },
                 .per_chunk = true});
}

}  // namespace

void define_reductions(OperatorTable& table) {
  define_reduction(table, "aten::sum", Sink::sum,
                   [](const Backward& b) { return Gradients{expand(b.grad(), b.x().shape())}; });
  define_reduction(table, "aten::amax", Sink::max, extreme_gradient);
  define_reduction(table, "aten::amin", Sink::min, extreme_gradient);
  define_moments(table);
  define_extremes(table);
  define_chunk_mean(table);
}

Expr sum(Expr x, const Dims& dims) {
  if (x.dtype() == DType::boolean) fail("a sum of booleans needs a cast first");
  return reduce("aten::sum", x, dims);
}

Expr amax(Expr x, const Dims& dims) { return reduce("aten::amax", x, dims); }
Expr amin(Expr x, const Dims& dims) { return reduce("aten::amin", x, dims); }

Expr extreme_or_nan(Expr x, const Dims& dims, bool largest) {
  return reduce(largest ? "aten::amax" : "aten::amin", x, dims, {{"or_nan", true}});
}

Expr mean(Expr x, const Dims& dims) {
  // A float16 sum overflows long before its mean does.
  const Expr wide = cast(x, accumulator_type(x.dtype()));
  return cast(sum(wide, dims) / scalar_like(wide, count_of(x, dims)), x.dtype());
}

Moments moments(Expr x, const Dims& dims) {
  const auto both =
      x.builder->nodes("koila::moments", {x}, {{"dims", shape_of(effective(x, dims))}});
  return {cast(both[0], x.dtype()), cast(both[1], x.dtype())};
}

}  // namespace koila
