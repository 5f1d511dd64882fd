#pragma once

// Weights of PyTorch's files that are distinct tensors over the same memory. Each has a gradient of
// its own there, and an update of one changes the other, which a plan's weights cannot do.

#include <cstdint>
#include <string>
#include <vector>

#include "compiler/import/load_model.h"

namespace koila {

/// Where a weight's elements lie, counted in elements.
struct Placement {
  std::string name;
  std::string storage;
  std::int64_t offset = 0;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
};

/// Throws IntentError if two of the graph's weights overlap, and a step changes either.
void refuse_shared_storage(const Graph& graph, const ImportOptions& options,
                           const std::vector<Placement>& placements);

}  // namespace koila
