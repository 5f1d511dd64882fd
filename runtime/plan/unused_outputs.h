#pragma once

// A caller's loss may leave outputs out, and other ones at each step. Autograd then runs none of
// the nodes behind them. A plan runs them all, and throws away what they give.

#include <string_view>

namespace koila {

/// The last output gradient of a plan that has several: a bool for each of the others, in order,
/// which is true where the caller gave none.
inline constexpr std::string_view kUnusedOutputs = "$unused";

/// Stands alone in `reached_by` for an input that no result depends on.
inline constexpr std::string_view kNoOutput = "$none";

}  // namespace koila
