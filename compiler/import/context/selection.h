#pragma once

// Rows that a mask selects, whose number depends on the data. While the model is read, that number
// is a symbol. Afterwards each selection has as many rows as it had candidates, and is masked
// wherever it is reduced. A spare row repeats a real one, so it computes nothing, such as a NaN,
// that the real rows do not.
//
// Rows stay in their candidates' places if they can. Where the model depends on their positions
// (it sorts, indexes, accumulates or returns them), the real ones are packed at the front.

#include <vector>

#include "compiler/ops/math.h"

namespace koila {

struct Selection {
  Symbol count;
  ValueId stand_in;  // a leaf, i64[count]: the positions of the true elements
  ValueId mask;      // bool[candidates]
  ValueId total;     // i64[]: the value of `count`
};

/// `mask` is a vector of truth values.
Selection select_true(Expr mask);

/// Removes the selection's symbol. An output that has it gets another that gives its size, as
/// runtime/plan/output_size.h says. Throws Error for a node that cannot honour the mask.
void resolve(Graph& graph, const Selection& selection);

}  // namespace koila
