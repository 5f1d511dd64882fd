#pragma once

// A gradient in the middle of a graph. A recorded backward kernel is imported as the pullback of
// its forward operator. It becomes ordinary nodes once the passes that look for forward patterns
// have run.

#include <vector>

#include "compiler/ops/math.h"

namespace koila {

/// `x`, which no pass looks through. Two `position`s make two variables of one value.
Expr variable(Expr x, std::int64_t position);

/// The gradient of each variable, given those of the results that are made from them.
std::vector<Expr> pullback(const std::vector<Expr>& results, const std::vector<Expr>& gradients,
                           const std::vector<Expr>& variables);

}  // namespace koila
