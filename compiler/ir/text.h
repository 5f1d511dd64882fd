#pragma once

// The IR as text, a line for each item. Weights' elements are not part of it.
//
//   dim batch = 7
//   %x = input "x" : f32[batch, 3] batch_axis 0
//   %w = parameter "w" : f32[3, 4]
//   %y = aten::matmul(%x, %w) : f32[batch, 4] at "/head/MatMul"
//   %s = aten::sum(%y) {dims=[0, 1]} : f32[1, 1]
//   output "total" = %s
//
// `pinned` may follow a node, and a sweep's body between `begin` and `end`. A list among
// the attributes stands in braces.

#include <string>

#include "compiler/ir/graph.h"

namespace koila {

std::string to_text(const Graph& graph);

}  // namespace koila
