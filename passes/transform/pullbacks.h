#pragma once

// For a step whose backward part was recorded.

#include <string>
#include <vector>

#include "compiler/ir/graph.h"

namespace koila {

/// Puts the operators' gradients in the place of each koila::pullback, and drops the variables.
Graph expand_pullbacks(Graph graph);

/// The outputs of these names become sums in accumulators, as a parameter's gradient is.
Graph store_as_gradients(Graph graph, const std::vector<std::string>& names);

}  // namespace koila
