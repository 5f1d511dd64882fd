#pragma once

// A value that is made from weights alone, such as a cast, a dequantisation or a merged adapter, is
// as large as a weight and would be held for the whole step. Sunk, it is made again for each node
// that reads it, inside that node's loops.

#include <cstdint>

#include "passes/schedule/propagate.h"

namespace koila {

/// Fills the splitting's last three fields. A reader of a sunk node reads what that one does.
void sink(const Dataflow& flow, Splitting& splitting);

/// The bytes that sinking keeps from being held.
std::int64_t sinkable_bytes(const Graph& graph);

}  // namespace koila
