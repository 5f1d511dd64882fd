#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// Turns fixed padding and cropping between windows into koila::slide, so that they do not stop a
/// spatial tile. As a concatenation or a view, each would need the whole dimension.
Graph expose_borders(Graph graph);

}  // namespace koila
