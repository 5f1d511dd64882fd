#pragma once

// PyTorch writes the gradients of many functions by hand. At kinks and at saturated inputs they
// differ from what the chain rule makes of the function's formula.

#include <string_view>
#include <vector>

#include "compiler/ops/math.h"

namespace koila {

/// Both broadcast to the value's shape.
struct Slope {
  Expr by;
  Expr slope;
};

/// `value`, whose gradient goes to each `by`, times its slope, and nowhere else.
Expr with_slopes(Expr value, const std::vector<Slope>& slopes);
/// `value`, which is differentiated as if it were `surrogate`.
Expr with_gradient_of(Expr value, Expr surrogate);
/// `value`, and gradients of 0 for `ignored`. To an optimiser that decays weights, that is not the
/// same as none.
Expr with_zero_gradients(Expr value, const std::vector<Expr>& ignored);

/// `amax` or `amin`. Where that is NaN, the NaNs share its gradient, as in torch.max.
Expr extreme_or_nan(Expr x, const Dims& dims, bool largest);
/// floor(a / b) of floats, without rounding the quotient first: 1 // 0.1 is 9.
Expr floor_divide(Expr a, Expr b);

/// For a graph that has its backward part: only the values stay, and what only served them is dead.
Graph drop_custom_gradients(Graph graph);

}  // namespace koila
