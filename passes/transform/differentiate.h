#pragma once

#include <vector>

#include "compiler/ir/builder.h"

namespace koila {

/// Makes a step of a graph from choose_outputs: forward and backward in one graph, with no outputs
/// and no updates. Each result is a leaf instead, which a koila::store fills. Gradient leaves start
/// at zero and are added to.
///
/// With no loss in the graph, a koila::pause gives the outputs' gradients, and says which are
/// unused. With a loss and any float16 value, the loss's own gradient is a floating Role::seed.
/// With no variables there is no backward part. A parameter that the loss does not depend on gets
/// no gradient, and a note.
Graph differentiate(Graph graph, const std::vector<ValueId>& variables);

/// Undoes broadcasting.
Expr sum_to(Expr gradient, const Shape& shape);

}  // namespace koila
