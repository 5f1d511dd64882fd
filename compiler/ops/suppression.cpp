// The greedy part of non-maximum suppression. Of boxes that are sorted best first, it keeps each
// eligible one that overlaps no kept one by more than `threshold`, until it has `limit`.

#include "compiler/ops/families.h"

namespace koila {
namespace {

std::vector<Type> suppression_types(const Typing& s) {
  s.operands(2, 2);
  if (s.in(0).dtype != DType::boolean || s.dim() != s.rank() - 1 ||
      accumulator_type(s.floating({1})) != s.in(1).dtype) {
    fail("it takes bool[..., n] along its last dimension, and f32 or f64 boxes");
  }
  Shape boxes = s.in(0).shape;
  boxes.emplace_back(4);
  s.same(s.in(1).shape, boxes);
  return {s.in(0)};
}

Factors suppression_factors(const Signature& s) {
  Factors factors = s.no_factors();
  for (int dim = 0; dim < s.dim(); ++dim) {
    const std::vector<int> factor{factors.add(s.in(0).shape[dim])};
    factors.operands[0][dim] = factors.operands[1][dim] = factors.results[0][dim] = factor;
  }
  return factors;
}

void lower_suppression(Lowering& l) {
  const Order order = row_major(l.rank());
  l.call("koila::suppress", {l.result(0, order), l.operand(0), l.operand(1, row_major(l.rank(1))),
                             l.get<double>("threshold"), l.get<Size>("limit")});
}

}  // namespace

void define_suppression(OperatorTable& table) {
  define(table, {.name = "koila::suppress",
                 .types = suppression_types,
                 .factors = suppression_factors,
                 .whole = "compares each box with all before it",
                 .lower = lower_suppression,
                 .scans = true,
                 .samples = {{{{DType::boolean, {3, 40}}, f32({3, 40, 4})},
                              {{"dim", Size(1)}, {"threshold", 0.05}, {"limit", Size(17)}}}}});
}

}  // namespace koila
