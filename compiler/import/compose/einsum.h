#pragma once

#include <string_view>
#include <vector>

#include "compiler/ops/math.h"

namespace koila {

/// NumPy's einsum, as matrix products from left to right.
Expr einsum(std::string_view equation, const std::vector<Expr>& operands);

/// How many different labels the equation of one operand has. A result with as many dimensions sums
/// over none of them.
int label_count(std::string_view equation, Expr operand);

}  // namespace koila
