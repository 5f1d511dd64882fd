// Operators that make values from nothing. Position in a tensor comes only from arange, which is
// small and never split, so no other operator needs to know where its chunk starts.

#include <algorithm>
#include <cmath>

#include "compiler/ops/families.h"
#include "compiler/ops/math.h"

namespace koila {
namespace {

void define_uniform(OperatorTable& table) {
  define(table,
         {.name = "koila::uniform",  // seed, each row's number, each column's number
          .types =
              [](const Typing& s) {
                s.operands(3, 3);
                if (s.same_dtype({0, 1, 2}) != DType::i64 || s.in(0).shape != Shape{2} ||
                    s.rank(1) < 1 || s.in(1).shape.back() != 1 || s.rank(2) != 1) {
                  fail("it takes i64[2], i64[..., 1] and i64[columns]");
                }
                return std::vector{f32(s.broadcast(s.in(1).shape, s.in(2).shape))};
              },
          .factors =
              [](const Signature& s) {
                Factors factors = s.parallel(s.out().shape);
                factors.operands[0] = {{}};
                return factors;
              },
          .flops = [](const Signature& s) { return product(s.out().shape) * 200; },
          .lower =
              [](Lowering& l) {
                const Order order = row_major(l.out().shape.size());
                l.call("koila::uniform",
                       {l.result(0, order), l.operand(0, {0}), l.operand(1, order),
                        l.operand(2, {0}), l.get<Size>("stream")});
              },
          .random = true,
          .samples = {{{i64({2}), i64({3, 4, 1}), i64({5})}, {{"stream", Size(7)}}}}});
}

Expr seed_of(Builder& builder) {
  const auto& leaves = builder.graph().leaves;
  const auto found = std::ranges::find(leaves, Role::seed, &Leaf::role);
  return found != leaves.end() ? builder[found->value] : builder.leaf(Role::seed, "seed", i64({2}));
}

}  // namespace

void define_sources(OperatorTable& table) {
  define(table,
         {.name = "aten::full",
          .types =
              [](const Typing& s) {
                s.operands(0, 0);
                literal_of(s.node());
                return std::vector<Type>{{s.get<DType>("dtype"), s.get<Shape>("shape")}};
              },
          .factors = [](const Signature& s) { return s.parallel(s.out().shape); },
          .builtin = Builtin::full,
          .samples = {{{}, {{"shape", Shape{3, 4}}, {"dtype", DType::f32}, {"value", 1.5}}}}});
  define(table, {.name = "aten::arange",
                 .types =
                     [](const Typing& s) {
                       s.operands(0, 0);
                       return std::vector{i64({s.get<Size>("end")})};
                     },
                 .decompose =
                     [](const Signature& s, Builder& builder, const std::vector<Expr>& /*none*/) {
                       return cumsum(full(builder, {s.get<Size>("end")}, DType::i64, Size(1)), 0) -
                              1.0;
                     },
                 .builtin = Builtin::arange,
                 .samples = {{{}, {{"end", Size(5)}}}}});
  define_uniform(table);
}

Expr full(Builder& builder, const Shape& shape, DType dtype, const Scalar& value) {
  // Each number has one spelling for its type, so that equal literals compare equal.
  const auto* size = std::get_if<Size>(&value);
  const auto whole = size != nullptr ? size->constant() : std::nullopt;
  Attribute literal;
  if (size != nullptr && (!whole || (!is_floating(dtype) && dtype != DType::boolean))) {
    literal = *size;
  } else if (const double number = whole ? static_cast<double>(*whole) : std::get<double>(value);
             is_floating(dtype)) {
    literal = dtype == DType::f64 ? number : static_cast<double>(static_cast<float>(number));
  } else if (dtype == DType::boolean) {
    literal = Size(number != 0 ? 1 : 0);
  } else if (std::abs(number) < 0x1p63) {
    literal = Size(static_cast<std::int64_t>(number));
  } else {
    literal = Size(number > 0 ? INT64_MAX : INT64_MIN);
  }
  return builder.node("aten::full", {}, {{"shape", shape}, {"dtype", dtype}, {"value", literal}});
}

Expr scalar_like(Expr x, const Scalar& value) { return full(*x.builder, {}, x.dtype(), value); }

Expr zeros_like(Expr x) { return full(*x.builder, x.shape(), x.dtype(), Size(0)); }

Expr Backward::grad(std::size_t i) const {
  const auto& known = gradients_[i];
  return known ? *known : zeros_like(y(i));
}

Expr arange(Builder& builder, const Size& count) {
  return builder.node("aten::arange", {}, {{"end", count}});
}

Expr is_positive(Builder& builder, const Size& size) {
  const Expr number = full(builder, {}, DType::i64, size);
  return lt(scalar_like(number, Size(0)), number);
}

Expr uniform(Builder& builder, const Shape& shape) {
  Shape rows = shape.empty() ? Shape{1} : shape;
  const Size columns = std::exchange(rows.back(), 1);
  const Size stream = std::ssize(builder.graph().types);  // no other node has this number
  // Rows are numbered by a sum that splits, so that no counter is held for the whole batch.
  Expr number = full(builder, Shape(rows.size(), 1), DType::i64, Size(0));
  for (std::size_t d = 0; d + 1 < rows.size(); ++d) {
    Shape along(rows.size(), 1);
    along[d] = rows[d];
    number = number * scalar_like(number, rows[d]) + reshape(arange(builder, rows[d]), along);
  }
  const Expr noise = builder.node(
      "koila::uniform", {seed_of(builder), number, arange(builder, columns)}, {{"stream", stream}});
  return reshape(noise, shape);
}

}  // namespace koila
