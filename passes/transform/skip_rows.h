#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// Gives matrix products and attention a mask of the rows that can change the step's results, such
/// as those that are neither padding nor ignored. All sizes stay as they are.
Graph skip_rows(Graph graph);

}  // namespace koila
