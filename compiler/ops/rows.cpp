// Operators that work on whole rows along one dimension.

#include <cmath>
#include "compiler/ops/collectives.h"
#include "compiler/ops/families.h"
#include "compiler/ops/math.h"
#include "runtime/plan/ranks.h"

namespace koila {
namespace {

using Types = std::vector<Type>;

Factors across_rows(const Signature& s) { return s.parallel(s.in(0).shape, {s.dim()}); }

/// The view with the node's dimension last, where kernels expect it.
View as_rows(const Signature& s, const View& view) {
  return permuted(view, with_innermost(row_major(s.rank()), s.dim()));
}

/// Makes an operand's rows contiguous, and gives the order for results like it.
std::pair<View, Order> contiguous_rows(Lowering& l) {
  const Order order = with_innermost(order_of(l.operand(0)), l.dim());
  return {as_rows(l, l.operand(0, order)), order};
}

Expr flip(Expr x, int dim) {
  const Expr positions = arange(*x.builder, x.size(dim));
  return take(x, dim, scalar_like(positions, x.size(dim) - 1) - positions);
}

Gradients softmax_gradient(const Backward& b) {
  const Expr y = cast(b.y(), accumulator_type(b.y().dtype()));
  // Both terms must see one gradient. Made again from 16 bits, it would be rounded in only one.
  const Expr grad = cast(b.grad(), y.dtype());
  if (grad.id != b.grad().id) y.builder->graph().nodes.back().pinned = true;
  return {cast(y * (grad - sum(grad * y, {b.dim()})), b.y().dtype())};
}

void define_softmax(OperatorTable& table) {
  define(table,
         {.name = "aten::softmax",  // zero_masked: a row that is masked whole gives zeros
          .types =
              [](const Typing& s) {
                s.operands(1, 1);
                wrap_dim(s.integer("dim"), s.rank());
                return Types{{s.floating({0}), s.in(0).shape}};
              },
          .factors = across_rows,
          .whole = "normalises along it",
          .gradient = softmax_gradient,
          .flops = [](const Signature& s) { return product(s.out().shape) * 30; },
          .lower =
              [](Lowering& l) {
                const auto [x, order] = contiguous_rows(l);
                l.call("koila::softmax",
                       {as_rows(l, l.result(0, order)), x, l.get<bool>("zero_masked")});
              },
          .builtin = Builtin::softmax,
          .overwrites = true,
          .samples = {{{f32({3, 4, 5})}, {{"dim", Size(1)}, {"zero_masked", false}}}}});
}

void define_cumsum(OperatorTable& table) {
  define(table, {.name = "aten::cumsum",
                 .types =
                     [](const Typing& s) {
                       s.operands(1, 1);
                       wrap_dim(s.integer("dim"), s.rank());
                       if (s.in(0).dtype == DType::boolean)
                         fail("a sum of booleans needs a cast first");
                       return Types{s.in(0)};
                     },
                 .factors = across_rows,
                 .whole = "carries a sum along it",
                 .gradient =
                     [](const Backward& b) {
                       return Gradients{flip(cumsum(flip(b.grad(), b.dim()), b.dim()), b.dim())};
                     },
                 .lower =
                     [](Lowering& l) {
                       l.call_returning(
                           "aten::cumsum",
                           {l.operand(0, row_major(l.rank())), Size(l.dim()), l.out().dtype}, 0);
                     },
                 .scans = true,
                 .samples = {{{f32({3, 4, 5})}, {{"dim", Size(1)}}}}});
}

void define_cummax(OperatorTable& table) {
  define(table, {.name = "aten::cummax",
                 .types = [](const Typing& s) { return Types{s.in(0), i64(s.in(0).shape)}; },
                 .factors = [](const Signature& s) { return s.parallel(s.in(0).shape, {s.dim()}); },
                 .whole = "carries a maximum along it",
                 .gradient =
                     [](const Backward& b) {
                       return Gradients{scatter_add(zeros_like(b.x()), b.dim(), b.y(1), b.grad())};
                     },
                 .lower =
                     [](Lowering& l) {
                       l.call_returning("aten::cummax",
                                        {l.operand(0, row_major(l.rank())), Size(l.dim())}, 0);
                     },
                 .selects = true,
                 .scans = true,
                 .samples = {{{f32({3, 4})}, {{"dim", Size(1)}}}}});
}

/// The best of every rank's best. The filling comes last, so it loses each tie.
std::vector<Expr> best_of_ranks(const Signature& s, const RankMerge& m) {
  Builder& builder = *m.parts[0].builder;
  const Size count = s.get<Size>("k") * ranks_symbol();
  const double worst = s.get<bool>("largest") ? -HUGE_VAL : std::nan("");
  const Expr values = m.collectives->gather(m.parts[0], s.dim(), count, worst);
  const Expr places =
      m.collectives->gather(m.parts[1] + scalar_like(m.parts[1], m.first), s.dim(), count);
  const std::vector<ValueId> best = builder.clone(s.node(), {values.id});
  return {builder[best[0]], gather(places, s.dim(), builder[best[1]])};
}

void define_topk(OperatorTable& table) {
  define(
      table,
      {.name = "aten::topk",
       .types =
           [](const Typing& s) {
             s.operands(1, 1);
             Shape shape = s.in(0).shape;
             const Size spare = shape[s.dim()] - s.get<Size>("k");
             if (spare.constant().value_or(0) < 0) fail("k is larger than the dimension");
             shape[s.dim()] = s.get<Size>("k");
             return Types{{s.in(0).dtype, shape}, {DType::i64, shape}};
           },
       .factors =
           [](const Signature& s) {
             Factors factors = across_rows(s);
             factors.factors[s.dim()] = {s.in(0).shape[s.dim()], Factor::Kind::reduce, true};
             factors.operands[0][s.dim()] = {s.dim()};
             return factors;
           },
       .whole = "sorts along it",
       .gradient =
           [](const Backward& b) {
             return Gradients{scatter_add(zeros_like(b.x()), b.dim(), b.y(1), b.grad())};
           },
       .merge =
           [](const Signature& s, const Merge& m) {
             m.totals[0].builder->nodes(
                 "koila::merge_topk", {m.totals[0], m.totals[1], m.parts[0], m.parts[1]},
                 {{"dim", Size(s.dim())}, {"seen", m.seen}, {"largest", s.get<bool>("largest")}});
           },
       .merge_ranks = best_of_ranks,
       .adapt =
           [](const Signature& s, const Signature& chunk, Attributes& attributes) {
             const Size& length = chunk.in(0).shape[s.dim()];
             if (length != s.in(0).shape[s.dim()]) attributes["k"] = min(s.get<Size>("k"), length);
           },
       .lower =
           [](Lowering& l) {
             const auto [x, order] = contiguous_rows(l);
             l.call("koila::topk", {as_rows(l, l.result(0, order)), as_rows(l, l.result(1, order)),
                                    x, l.get<bool>("largest")});
           },
       .builtin = Builtin::topk,
       .selects = true,
       .samples = {{{f32({3, 7, 4})}, {{"dim", Size(1)}, {"k", Size(3)}, {"largest", true}}}}});
  define_merger(table, "koila::merge_topk", [](Lowering& l) {
    const auto rows = [&](std::size_t i) { return as_rows(l, l.operand(i)); };
    l.call("koila::merge_topk",
           {rows(0), rows(1), rows(2), rows(3), l.get<Size>("seen"), l.get<bool>("largest")});
  });
}

}  // namespace

void define_rows(OperatorTable& table) {
  define_softmax(table);
  define_cumsum(table);
  define_cummax(table);
  define_topk(table);
}

Expr softmax(Expr x, int dim) {
  return x.builder->node("aten::softmax", {x},
                         {{"dim", Size(wrap_dim(dim, x.rank()))}, {"zero_masked", false}});
}

Expr cumsum(Expr x, int dim) {
  return x.builder->node("aten::cumsum", {x}, {{"dim", Size(wrap_dim(dim, x.rank()))}});
}

std::pair<Expr, Expr> topk(Expr x, int dim, const Size& k, bool largest) {
  if (!x.builder->assume_at_most(k, x.size(dim)))
    fail(x.builder->source(), " takes the best ", k, " of only ", x.builder->hint(x.size(dim)));
  const auto both = x.builder->nodes(
      "aten::topk", {x}, {{"dim", Size(wrap_dim(dim, x.rank()))}, {"k", k}, {"largest", largest}});
  return {both[0], both[1]};
}

}  // namespace koila
