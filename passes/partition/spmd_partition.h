#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// From a differentiated graph to what each data-parallel rank runs on its share of the batch.
///
/// A share is one more chunk, so the barriers say where ranks meet: a reduction over the batch is
/// merged across them, and a value that is needed whole is gathered. Gradients stay partial until
/// the end of the step. Inputs with a batch axis, their gradients and outputs with such an axis
/// become shares; every other result is whole on every rank. `ranks` only sets the hints.
/// Stores must name an input's gradient itself, and no view of it.
Graph spmd_partition(const Graph& graph, int ranks);

}  // namespace koila
