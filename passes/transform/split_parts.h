#pragma once

#include <optional>
#include <vector>

#include "compiler/ir/graph.h"

namespace koila {

/// What becomes a ProgramPart.
struct GraphPart {
  Graph graph;
  std::size_t next = 0;
  std::optional<std::size_t> otherwise;
};

/// Cuts a graph wherever it must know a size or a condition to go on. Returns the parts, and leaves
/// the rest in `graph`. Each node runs in the last part that can have it.
///
/// No gradient flows into a part, so a graph that `trains` computes again what it needs of them.
std::vector<GraphPart> split_parts(Graph& graph, bool trains);

}  // namespace koila
