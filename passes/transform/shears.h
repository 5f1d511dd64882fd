#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// Models shift each row of a matrix by its own number, as relative positions need, by reading the
/// matrix with another row length. No chunk of rows can pass through that, so it becomes a gather.
Graph expose_shears(Graph graph);

}  // namespace koila
