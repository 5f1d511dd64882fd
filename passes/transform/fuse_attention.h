#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// Makes one koila::attention of each softmax that stands between two matrix products, with only
/// scales, masks and biases around it. Attention stays spelled out where its weights have another
/// reader, as they do under dropout.
Graph fuse_attention(Graph graph);

}  // namespace koila
