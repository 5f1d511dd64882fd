#pragma once

// With the batch as the outer loop, every weight and gradient is in use for the whole step. To
// interchange the loops, the planner cuts the graph into layers and runs all chunks through each in
// turn. A spilled weight then comes in once a pass, and its gradient leaves when its layer ends.

#include <cstdint>
#include <vector>

#include "passes/schedule/propagate.h"

namespace koila {

/// By node, the spilled weights and gradients that it needs whole, in ascending order.
using WeightNeeds = std::vector<std::vector<ValueId>>;

/// `spilled` says which of the graph's leaves are, by position. Those that are negligible beside
/// `limit` are left out.
WeightNeeds spilled_needs(const Dataflow& flow, const Splitting& splitting,
                          const std::vector<bool>& spilled, std::int64_t limit);

/// Each node's layer, which is none before its operands'. A layer needs at most `limit` bytes,
/// unless one node does. The cuts lie where least is passed on to the nodes that follow.
std::vector<int> layers_of(const Dataflow& flow, const Splitting& splitting,
                           const WeightNeeds& needs, std::int64_t limit);

}  // namespace koila
