#include <algorithm>

#include "compiler/ops/families.h"
#include "compiler/ops/math.h"

namespace koila {
namespace {

using Types = std::vector<Type>;

Attributes along(Expr x, int dim) { return {{"dim", Size(wrap_dim(dim, x.rank()))}}; }

void check_index(const Typing& s, std::size_t i) {
  if (s.in(i).dtype != DType::i64) fail("the index is not i64");
}

void lower_cat(Lowering& l) {
  std::vector<View> parts;
  Order order = row_major(l.rank());
  for (std::size_t i = 0; i < l.arity(); ++i) {
    parts.push_back(l.operand(i));
    if (order == row_major(l.rank())) order = order_of(parts.back());
  }
  const View out = l.result(0, l.preferred(0).value_or(order), {any_strides}).view;
  Size start;
  for (const View& part : parts) {
    l.copy(narrowed(out, l.dim(), start, part.shape[l.dim()]), part);
    start = start + part.shape[l.dim()];
  }
}

void define_cat(OperatorTable& table) {
  define(table, {.name = "aten::cat",
                 .types =
                     [](const Typing& s) {
                       Type type = s.in(0);
                       for (std::size_t i = 1; i < s.arity(); ++i) {
                         s.same(s.in(0).shape, s.in(i).shape, s.dim());
                         type.dtype = s.same_dtype({0, i});
                         type.shape[s.dim()] = type.shape[s.dim()] + s.in(i).shape[s.dim()];
                       }
                       return Types{type};
                     },
                 .factors = [](const Signature& s) { return s.parallel(s.out().shape, {s.dim()}); },
                 .whole = "joins tensors along it",
                 .gradient =
                     [](const Backward& b) {
                       Shape lengths;
                       for (std::size_t i = 0; i < b.arity(); ++i)
                         lengths.push_back(b.x(i).size(b.dim()));
                       const std::vector<Expr> parts = split(b.grad(), b.dim(), lengths);
                       return Gradients(parts.begin(), parts.end());
                     },
                 .lower = lower_cat,
                 .builtin = Builtin::cat,
                 .samples = {{{f32({3, 2, 4}), f32({3, 5, 4})}, {{"dim", Size(1)}}}}});
}

Gradients gather_gradient(const Backward& b) {
  const int dim = b.dim();
  const Size count = b.x().size(dim);
  if (b.x(1).size(dim) != 1) return {scatter_add(zeros_like(b.x()), dim, b.x(1), b.grad())};

  // One pick from each row is a comparison, which fuses with its neighbours and needs no zeros.
  // Floats hold these positions exactly, and let the comparison share their loop.
  const bool exact = count.constant().value_or(INT64_MAX) <= (1 << 24);
  const DType dtype = exact ? accumulator_type(b.x().dtype()) : DType::i64;
  Shape column(b.x().rank() - dim, 1);
  column[0] = count;
  const Expr positions = reshape(cast(arange(*b.x().builder, count), dtype), column);
  return {where(eq(positions, cast(b.x(1), dtype)), b.grad(), scalar_like(b.x(), 0.0))};
}

void define_gather(OperatorTable& table) {
  define(table, {.name = "aten::gather",
                 .types =
                     [](const Typing& s) {
                       s.operands(2, 2);
                       check_index(s, 1);
                       s.same(s.in(0).shape, s.in(1).shape, s.dim());
                       return Types{{s.in(0).dtype, s.in(1).shape}};
                     },
                 .factors =
                     [](const Signature& s) {
                       Factors factors = s.parallel(s.out().shape);
                       factors.operands[0][s.dim()].clear();
                       return factors;
                     },
                 .whole = "picks from anywhere along it",
                 .gradient = gather_gradient,
                 .lower =
                     [](Lowering& l) {
                       const View x = l.operand(0);
                       const View out = l.result(0, row_major(l.rank()), {any_strides}).view;
                       l.call("koila::gather", {out, x, Size(l.dim()), l.operand(1)});
                     },
                 .builtin = Builtin::gather,
                 .samples = {{{f32({4, 3}), i64({4, 5})}, {{"dim", Size(1)}}},
                             {{f32({4, 3, 5}), i64({4, 1, 5})}, {{"dim", Size(1)}}}}});
  define(table, {.name = "aten::scatter_add",
                 .types =
                     [](const Typing& s) {
                       s.operands(3, 3);
                       check_index(s, 1);
                       s.same(s.in(0).shape, s.in(1).shape, s.dim());
                       s.same(s.in(1).shape, s.in(2).shape);
                       return Types{{s.same_dtype({0, 2}), s.in(0).shape}};
                     },
                 .factors = [](const Signature& s) { return s.parallel(s.out().shape, {s.dim()}); },
                 .whole = "adds to anywhere along it",
                 .gradient =
                     [](const Backward& b) {
                       return Gradients{b.grad(), std::nullopt, gather(b.grad(), b.dim(), b.x(1))};
                     },
                 .lower =
                     [](Lowering& l) {
                       const View out = l.result(0, row_major(l.rank()), {any_strides}).view;
                       l.copy(out, l.operand(0));
                       l.call("koila::scatter_add",
                              {out, Size(l.dim()), l.operand(1), l.operand(2)});
                     },
                 .builtin = Builtin::scatter_add,
                 .samples = {{{f32({4, 3}), i64({4, 5}), f32({4, 5})}, {{"dim", Size(1)}}}}});
}

// Scatters whose partial results merge, so that they split along the index too, as by the edges of
// a graph. Their first operands are the source and the index.

Types scattered_types(const Typing& s, const Shape& shape) {
  check_index(s, 1);
  s.same(s.in(0).shape, s.in(1).shape);
  s.same(s.in(0).shape, shape, s.dim());
  if (element_bytes(s.in(0).dtype) < 4) fail("its source must be widened first");
  return {{s.same_dtype({0, 2}), shape}};
}

Factors scattered_factors(const Signature& s) {
  Factors factors = s.parallel(s.in(0).shape, {s.dim()});
  const int places = factors.add(s.in(0).shape[s.dim()], Factor::Kind::reduce);
  factors.operands[0][s.dim()] = factors.operands[1][s.dim()] = {places};
  return factors;
}

void define_scatter_sum(OperatorTable& table) {
  define(
      table,
      {.name = "koila::scatter_sum",  // scatter_add, to zeros
       .types =
           [](const Typing& s) {
             s.operands(2, 2);
             return scattered_types(s, s.get<Shape>("shape"));
           },
       .factors = scattered_factors,
       .whole = "adds to anywhere along it",
       .gradient = [](const Backward& b) { return Gradients{gather(b.grad(), b.dim(), b.x(1))}; },
       .combiner = Sink::sum,
       .lower =
           [](Lowering& l) {
             const View source = l.operand(0);
             const View index = l.operand(1);
             const Destination out = l.result(0, row_major(l.rank()), {any_strides, true});
             l.call("koila::scatter_sum", {out.view, Size(l.dim()), index, source, out.add});
           },
       .samples = {{{f32({4, 5}), i64({4, 5})}, {{"dim", Size(1)}, {"shape", Shape{4, 3}}}}}});
}

/// The third operand is what the elements compete with.
void define_scatter_extreme(OperatorTable& table, const std::string& reduce, Sink combiner) {
  define(table,
         {.name = "koila::scatter_" + reduce,
          .types =
              [](const Typing& s) {
                s.operands(3, 3);
                return scattered_types(s, s.in(2).shape);
              },
          .factors = scattered_factors,
          .whole = "writes to anywhere along it",
          .combiner = combiner,
          .lower =
              [reduce](Lowering& l) {
                constexpr std::int64_t kSortBytes = 64;  // for each place, if ATen sorts them
                l.call_returning("aten::scatter_reduce.two",
                                 {l.operand(2), Size(l.dim()), l.operand(1), l.operand(0), reduce},
                                 l.in(1).shape[l.dim()] * kSortBytes);
              },
          .selects = true,
          .samples = {{{f32({5, 4}), i64({5, 4}), f32({3, 4})}, {{"dim", Size(0)}}}}});
}

}  // namespace

void define_indexing(OperatorTable& table) {
  define_cat(table);
  define_gather(table);
  define_scatter_sum(table);
  define_scatter_extreme(table, "amax", Sink::max);
  define_scatter_extreme(table, "amin", Sink::min);
}

Expr cat(const std::vector<Expr>& parts, int dim) {
  if (parts.empty()) fail("there is nothing to concatenate");
  std::vector<Expr> filled = parts;
  std::erase_if(filled, [&](Expr part) { return part.size(dim) == 0; });
  if (filled.size() <= 1) return filled.empty() ? parts[0] : filled[0];
  return parts[0].builder->node("aten::cat", filled, along(parts[0], dim));
}

Expr pad(Expr x, int dim, const Size& before, const Size& after, double value) {
  if (before == 0 && after == 0) return x;
  const auto border = [&](const Size& length) {
    Shape shape = x.shape();
    shape[wrap_dim(dim, x.rank())] = length;
    return full(*x.builder, shape, x.dtype(), value);
  };
  return cat({border(before), x, border(after)}, dim);
}

Expr gather(Expr x, int dim, Expr index) {
  return x.builder->node("aten::gather", {x, index}, along(x, dim));
}

Expr scatter_add(Expr x, int dim, Expr index, Expr source) {
  return x.builder->node("aten::scatter_add", {x, index, source}, along(x, dim));
}

}  // namespace koila
