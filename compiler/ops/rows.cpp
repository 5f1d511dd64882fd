// Operators that work on whole rows along one dimension.

#include "compiler/ops/families.h"
#include "compiler/ops/math.h"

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
  const Expr grad =
      b.grad().dtype() == y.dtype()
          ? b.grad()
          : y.builder->node("aten::to", {b.grad()}, {{"dtype", y.dtype()}, {"pinned", true}});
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
                 .samples = {{{f32({3, 4, 5})}, {{"dim", Size(1)}}}}});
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
       .adapt =
           [](const Signature& s, const Types& operands, Attributes& attributes) {
             const Size& length = operands[0].shape[s.dim()];
             if (length != s.in(0).shape[s.dim()]) attributes["k"] = min(s.get<Size>("k"), length);
           },
       .lower =
           [](Lowering& l) {
             const auto [x, order] = contiguous_rows(l);
             l.call("koila::topk", {as_rows(l, l.result(0, order)), as_rows(l, l.result(1, order)),
                                    x, l.get<bool>("largest")});
           },
       .samples = {{{f32({3, 7, 4})}, {{"dim", Size(1)}, {"k", Size(3)}, {"largest", true}}}}});
  define(table, {.name = "koila::merge_topk",
                 .types =
                     [](const Typing& s) {
                       s.operands(4, 4);
                       for (std::size_t i = 1; i < 4; ++i)
                         s.same(s.in(0).shape, s.in(i).shape, s.dim());
                       return Types{};
                     },
                 .factors =
                     [](const Signature& s) {
                       Factors factors = across_rows(s);
                       for (Factor& factor : factors.factors)
                         factor.major_only = true;  // `dim` must keep its place
                       return factors;
                     },
                 .lower =
                     [](Lowering& l) {
                       std::vector<Argument> arguments;
                       arguments.reserve(6);
                       for (std::size_t i = 0; i < 4; ++i)
                         arguments.emplace_back(as_rows(l, l.operand(i)));
                       arguments.insert(arguments.end(),
                                        {l.get<Size>("seen"), l.get<bool>("largest")});
                       l.call("koila::merge_topk", std::move(arguments));
                     },
                 .writes = 2});
}

}  // namespace

void define_rows(OperatorTable& table) {
  define_softmax(table);
  define_cumsum(table);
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
