#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// Keeps partial sums partial. A gradient that is a sum, a view or a concatenation of contributions
/// becomes one store for each, into the matching view of its accumulator. So a shared weight needs
/// no second buffer and makes no barrier. Afterwards each store stands right after the node that
/// makes its value.
///
/// Where a batch is `shared` among ranks, each has only its share of an input's gradient, and a
/// view of the whole need not be a view of that. So contributions go to that leaf itself.
Graph split_accumulation(Graph graph, bool shared);

}  // namespace koila
