#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// Mixed precision: each matrix product and convolution of float32 takes its operands, and gives
/// its result, rounded to `narrow`, which is bfloat16 or float16. Weights, gradients' accumulators
/// and all other work stay as they are.
Graph mix_precision(Graph graph, DType narrow);

}  // namespace koila
