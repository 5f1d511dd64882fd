#pragma once

// Calls of ATen functions that Koila has no definition for. Their result types and their scratch
// come from running them at a few small sizes. The runtime checks each result against its type.

#include <string>
#include <vector>

#include "compiler/import/compose/probe.h"

namespace koila {

struct OpaqueResults {
  std::vector<Expr> values;
  std::vector<std::size_t> aliased;  // the operands whose memory they share in PyTorch
};

/// Each of `splits` is an index that the function is parallel in: its dimension in each operand and
/// then in each result, or -1 for an operand that lacks it. A pointwise function needs none.
OpaqueResults opaque(Builder& builder, OpaqueCall call, std::vector<Ints> splits = {});

/// The same for a function that an importer has chosen, such as "aten::linalg_det".
std::vector<Expr> opaque(Builder& builder, const std::string& name,
                         const std::vector<OpaqueArgument>& arguments,
                         std::vector<Ints> splits = {});

/// Names the graph's opaque functions for the user. Empty if it has none.
std::string opaque_note(const Graph& graph);

}  // namespace koila
