#pragma once

// Sizes and branches that depend on the data. An importer says here where they are, and
// passes/transform/split_parts.h cuts the graph at those places, so no other pass sees them.

#include <optional>
#include <vector>

#include "compiler/ir/graph.h"

namespace koila {

/// Nodes that run one after another. Names are those of a part's outputs, as in
/// runtime/plan/parts.h.
struct BasicBlock {
  ValueId first{};           // it makes the values from this one up to the next block's first
  std::vector<Named> reads;  // sizes, which the block's later nodes may use
  /// These happen together at its end: to carried leaves, to sizes and to the condition.
  std::vector<Named> assignments;
  std::vector<Guard> guards;  // the last block's are the graph's
  std::size_t next = 0;
  std::optional<std::size_t> otherwise;  // in the place of `next`, if the condition is 0
};

/// The first block starts the model, and the last makes its outputs.
struct ControlFlow {
  std::vector<BasicBlock> blocks;
};

}  // namespace koila
