#pragma once

// Finds the structure of attention's masks. The last two dimensions of a mask are the queries and
// the keys, and all that comes back broadcasts against it.

#include <vector>

#include "compiler/ops/attention.h"
#include "passes/transform/rewriter.h"

namespace koila {

/// A key is seen where all the limits and conditions hold, and the biases add to its score.
struct Masks {
  std::vector<Limit> limits;
  std::vector<Expr> conditions;  // boolean, and of no structure that is known
  std::vector<Expr> biases;

  void append(const Masks& more);
};

/// The masks that let a key be seen where `condition` is `wanted`.
Masks masks_where(Rewriter& r, Expr condition, bool wanted);

/// The masks that adding `bias` to the scores comes to.
Masks masks_adding(Rewriter& r, Expr bias);

/// x's size along a dimension that is counted from the end, and 1 if it lacks that dimension.
Size size_from_end(Expr x, int dim);

/// True for a reshape that changes only the dimensions before the last two.
bool keeps_matrices(Rewriter& r, const Node& reshape);

/// x, broadcast to the leading dimensions `from`, which then become `to`.
Expr regroup_leading(Expr x, const Shape& from, const Shape& to);

/// The dimensions before the last two.
Shape leading(Expr x);

}  // namespace koila
