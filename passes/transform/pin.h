#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// Marks the nodes that must run just once. A recomputed value may differ in its last bits, since a
/// kernel's order of summation depends on the chunk. That matters where a value is compared with
/// one of its own elements, as in x == max(x): no element would be equal any more.
Graph pin(Graph graph);

}  // namespace koila
