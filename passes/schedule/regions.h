#pragma once

#include <string>
#include <vector>

#include "passes/schedule/propagate.h"

namespace koila {

/// A sweep, or one node that runs whole. Recomputation later adds nodes to both kinds.
struct Region {
  std::optional<Size> extent;  // of a sweep
  std::string index;
  std::string barrier;           // why it cannot run sooner
  std::vector<NodeIndex> nodes;  // ascending
};

/// Orders the nodes by their barriers. What accumulates runs as early as it can, and everything
/// else in the first region that needs it, so forward work lands beside the backward work that
/// reads it. Each connected part of a level is one sweep. With `layers`, which are by node, each
/// layer's sweeps also wait for those of the layer before.
std::vector<Region> make_regions(const Dataflow& flow, const Splitting& splitting,
                                 const std::vector<int>& layers = {});

}  // namespace koila
