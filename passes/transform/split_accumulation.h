#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// Keeps partial sums partial. A gradient that is a sum, a view or a concatenation of contributions
/// becomes one store for each, into the matching view of its accumulator. So a shared weight needs
/// no second buffer and makes no barrier. Afterwards each store stands right after the node that
/// makes its value.
Graph split_accumulation(Graph graph);

}  // namespace koila
