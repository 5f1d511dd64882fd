#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// Removes dead, repeated and constant work, and moves work to the smallest tensor that can take
/// it. Values and gradients stay the same up to rounding.
Graph simplify(Graph graph);

}  // namespace koila
