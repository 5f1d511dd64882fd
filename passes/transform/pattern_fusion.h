#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// Puts back the fused operators that exporters spell out: GELU, a softmax whose masked rows are
/// zeros, and a matrix product with its bias. It needs a simplified graph, and comes before
/// differentiation, so that gradients are fused too and keep fewer values.
Graph pattern_fusion(Graph graph);

}  // namespace koila
