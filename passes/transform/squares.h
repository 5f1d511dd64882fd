#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// A loss over all pairs reads its scores by rows and by columns, and a sweep has only rows. Where
/// the graph transposes a square, this changes two things that would keep such squares whole:
/// - A square that is made from vectors alone, such as one-hot labels, is copied for each reader.
/// - A pick of one element from each row becomes a masked sum.
Graph untangle_squares(Graph graph);

}  // namespace koila
