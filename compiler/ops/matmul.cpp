#include <algorithm>

#include "compiler/ops/families.h"
#include "compiler/ops/math.h"
#include "runtime/cost/masked_scratch.h"

namespace koila {
namespace {

Shape batch_of(const Shape& shape) { return {shape.begin(), shape.end() - 2}; }

std::vector<Type> matmul_types(const Typing& s) {
  s.operands(2, 3);
  const int rank = s.rank();
  if (rank < 2 || s.rank(1) != rank) fail("it takes matrices with equal ranks");
  const Shape& a = s.in(0).shape;
  const Shape& b = s.in(1).shape;
  s.same(a[rank - 1], b[rank - 2]);
  if (s.arity() == 3) s.same(s.in(2).shape, Shape{b[rank - 1]});
  Shape shape = s.broadcast(batch_of(a), batch_of(b));
  shape.insert(shape.end(), {a[rank - 2], b[rank - 1]});
  return {{s.floating({0, 1, 2}), shape}};
}

/// ... m k, ... k n, n -> ... m n
Factors matmul_factors(const Signature& s) {
  const int m = s.rank() - 2;
  const int n = s.rank() - 1;
  Factors factors = s.parallel(s.out().shape);
  // Each partial product would add the bias again.
  const int k =
      factors.add(s.in(0).shape[n], s.arity() == 3 ? Factor::Kind::whole : Factor::Kind::reduce);
  factors.operands[0][n] = factors.operands[1][m] = {k};
  return factors;
}

/// True if rows or columns are contiguous and do not overlap, as BLAS needs.
bool is_matrix(const View& view) {
  const std::size_t rank = view.shape.size();
  const auto lies = [&](std::size_t inner, std::size_t outer) {
    return (view.shape[inner] == 1 || view.strides[inner] == 1) &&
           (view.shape[outer] == 1 || view.strides[outer] != 0);
  };
  return lies(rank - 1, rank - 2) || lies(rank - 2, rank - 1);
}

View matrix_operand(Lowering& l, std::size_t i) {
  const View view = l.operand(i);
  return is_matrix(view) ? view : l.operand(i, row_major(l.rank(i)));
}

void lower_matmul(Lowering& l) {
  const Order rows = row_major(l.rank());
  const View a = matrix_operand(l, 0);
  const View b = matrix_operand(l, 1);
  const Argument bias = l.arity() == 3 ? Argument(l.operand(2, {0})) : Argument();
  Order order = l.preferred(0).value_or(rows);
  if (order.back() < l.rank() - 2) order = rows;
  const Destination out = l.result(0, order, {is_matrix, l.arity() == 2});
  l.call("koila::matmul", {out.view, a, b, bias, out.add},
         matmul_scratch(l.out().dtype, l.out().shape, a.shape.back()));
}

// Masked products take two matrices, a boolean for each row, and perhaps a bias. The rows are the
// first matrix's and the result's, which is zero in the others. If "summed", they are the second's.

std::vector<Type> masked_types(const Typing& s) {
  const bool summed = s.get<bool>("summed");
  s.operands(3, summed ? 3 : 4);
  if (s.rank() != 2 || s.rank(1) != 2 || s.in(2).dtype != DType::boolean)
    fail("it takes two matrices and a boolean mask");
  s.same(s.in(0).shape[1], s.in(1).shape[0]);
  s.same(s.in(2).shape, Shape{s.in(0).shape[summed ? 1 : 0]});
  if (s.arity() == 4) s.same(s.in(3).shape, Shape{s.in(1).shape[1]});
  return {{s.floating({0, 1, 3}), {s.in(0).shape[0], s.in(1).shape[1]}}};
}

/// m k, k n, m or k, n -> m n
Factors masked_factors(const Signature& s) {
  Factors factors = s.parallel(s.out().shape);
  const int k =
      factors.add(s.in(0).shape[1], s.arity() == 4 ? Factor::Kind::whole : Factor::Kind::reduce);
  factors.operands[0][1] = factors.operands[1][0] = {k};
  factors.operands[2] = {{s.get<bool>("summed") ? k : 0}};
  return factors;
}

void lower_masked(Lowering& l) {
  const View a = matrix_operand(l, 0);
  const View b = matrix_operand(l, 1);
  const View mask = l.operand(2, {0});
  const Argument bias = l.arity() == 4 ? Argument(l.operand(3, {0})) : Argument();
  const bool summed = l.get<bool>("summed");
  const Destination out =
      l.result(0, l.preferred(0).value_or(row_major(2)), {is_matrix, l.arity() == 3});
  const bool sums_aside = summed && !out.add && element_bytes(l.out().dtype) == 2;
  l.call("koila::masked_matmul", {out.view, a, b, bias, mask, l.repeats(2), summed, out.add},
         masked_matmul_scratch(l.out().dtype, l.out().shape, a.shape[1], summed) +
             (sums_aside ? product(l.out().shape) * 4 + 512 : Size(0)));
}

Size matmul_flops(const Signature& s) { return product(s.out().shape) * s.in(0).shape.back() * 2; }

// Grouped products. The last operand has each row's group, so a chunk need not know where it
// starts. A row whose number is no group's counts as zeros.

DType grouped_dtype(const Typing& s, int second_rank) {
  s.operands(3, 3);
  if (s.rank() != 2 || s.rank(1) != second_rank || s.in(2).dtype != DType::i64)
    fail("it takes a matrix, a tensor of rank ", second_rank, " and i64 groups");
  s.same(s.in(2).shape, Shape{s.in(0).shape[0]});
  return s.floating({0, 1});
}

/// m k, g k n, m -> m n
Factors grouped_factors(const Signature& s) {
  Factors factors;
  const int m = factors.add(s.in(0).shape[0]);
  const int k = factors.add(s.in(0).shape[1], Factor::Kind::reduce);
  const int n = factors.add(s.in(1).shape[2]);
  factors.operands = {{{m}, {k}}, {{}, {k}, {n}}, {{m}}};
  factors.results = {{{m}, {n}}};
  return factors;
}

/// m k, m n, m -> g k n
Factors grouped_outer_factors(const Signature& s) {
  Factors factors;
  const int m = factors.add(s.in(0).shape[0], Factor::Kind::reduce);
  const int k = factors.add(s.in(0).shape[1]);
  const int n = factors.add(s.in(1).shape[1]);
  factors.operands = {{{m}, {k}}, {{m}, {n}}, {{m}}};
  factors.results = {{{}, {k}, {n}}};
  return factors;
}

Size grouped_flops(const Signature& s) { return product(s.in(0).shape) * s.in(1).shape.back() * 2; }

void lower_grouped(Lowering& l, const Size& summed) {
  const View a = matrix_operand(l, 0);
  const View b = matrix_operand(l, 1);
  const View groups = l.operand(2, {0});
  const Shape& shape = l.out().shape;
  const Destination out = l.result(0, row_major(shape.size()), {is_matrix, true});
  l.call(l.node().op->name, {out.view, a, b, groups, out.add},
         matmul_scratch(l.out().dtype, {shape.end() - 2, shape.end()}, summed));
}

}  // namespace

void define_grouped_matmul(OperatorTable& table) {
  define(table,
         {.name = "koila::grouped_matmul",  // each row, times its group's matrix
          .types =
              [](const Typing& s) {
                const DType dtype = grouped_dtype(s, 3);
                s.same(s.in(0).shape[1], s.in(1).shape[1]);
                return std::vector<Type>{{dtype, {s.in(0).shape[0], s.in(1).shape[2]}}};
              },
          .factors = grouped_factors,
          .whole = "picks a matrix from anywhere along it",
          .flops = grouped_flops,
          .combiner = Sink::sum,
          .lower = [](Lowering& l) { lower_grouped(l, l.in(0).shape[1]); },
          .samples = {{{f32({9, 3}), f32({2, 3, 4}), i64({9})}}}});
  define(table,
         {.name = "koila::grouped_outer",  // for each group, the sum of its rows' outer products
          .types =
              [](const Typing& s) {
                const DType dtype = grouped_dtype(s, 2);
                s.same(s.in(0).shape[0], s.in(1).shape[0]);
                return std::vector<Type>{
                    {dtype, {s.get<Size>("groups"), s.in(0).shape[1], s.in(1).shape[1]}}};
              },
          .factors = grouped_outer_factors,
          .whole = "adds to anywhere along it",
          .flops = grouped_flops,
          .combiner = Sink::sum,
          .lower = [](Lowering& l) { lower_grouped(l, l.in(0).shape[0]); },
          .samples = {{{f32({9, 3}), f32({9, 4}), i64({9})}, {{"groups", Size(2)}}},
                      {{f32({9, 3}), f32({9, 4}), i64({9})}, {{"groups", Size(4)}}}}});
}

void define_matmul(OperatorTable& table) {
  define(table,
         {.name = "aten::matmul",  // with a third operand, a bias
          .types = matmul_types,
          .factors = matmul_factors,
          .whole = "sums over it",
          .gradient =
              [](const Backward& b) {
                // The weight's gradient comes first: after it, the other operand can go.
                const Gradients bias(b.arity() - 2, b.grad());
                const Expr second = matmul(transpose(b.x(0), -1, -2), b.grad());
                Gradients all{matmul(b.grad(), transpose(b.x(1), -1, -2)), second};
                all.insert(all.end(), bias.begin(), bias.end());
                return all;
              },
          .flops = matmul_flops,
          .combiner = Sink::sum,
          .lower = lower_matmul,
          .builtin = Builtin::matmul,
          .samples = {{{f32({5, 3}), f32({3, 4})}},
                      {{f32({5, 3}), f32({3, 4}), f32({4})}},
                      {{f32({3, 1, 5, 3}), f32({3, 4, 3, 4})}}}});
  const Type mask{DType::boolean, {40}};
  define(table, {.name = "koila::masked_matmul",
                 .types = masked_types,
                 .factors = masked_factors,
                 .whole = "sums over it",
                 .flops = matmul_flops,
                 .combiner = Sink::sum,
                 .lower = lower_masked,
                 .samples = {{{f32({40, 3}), f32({3, 4}), mask}, {{"summed", false}}},
                             {{f32({40, 3}), f32({3, 4}), mask, f32({4})}, {{"summed", false}}},
                             {{f32({3, 40}), f32({40, 4}), mask}, {{"summed", true}}}}});
}

Expr matmul(Expr a, Expr b) {
  if (a.rank() == 0 || b.rank() == 0) fail("a matrix product cannot take a scalar");
  if (b.rank() == 1) return squeeze(matmul(a, unsqueeze(b, 1)), -1);
  if (a.rank() == 1) return squeeze(matmul(unsqueeze(a, 0), b), -2);
  if (!is_floating(a.dtype())) {
    return squeeze(sum(unsqueeze(a, -1) * unsqueeze(b, -3), {-2}), -2);
  }
  if (b.rank() == 2 && a.rank() > 2) {
    // One tall product, whose gradient sums over all the rows without a batch of partial results.
    Shape shape = a.shape();
    shape.pop_back();
    const Expr rows = matmul(reshape(a, {product(shape), a.size(-1)}), b);
    shape.push_back(b.size(1));
    return reshape(rows, shape);
  }
  const int rank = std::max(a.rank(), b.rank());
  return a.builder->node("aten::matmul", {with_rank(a, rank), with_rank(b, rank)});
}

}  // namespace koila
