#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "compiler/ir/graph.h"
#include "runtime/cost/cost_model.h"

namespace koila {

/// What one attempt at a schedule aims for.
struct Strategy {
  CostModel cost_model;
  /// For results, kept values and a sweep's own values: the budget less weights and inputs.
  std::int64_t room = INT64_MAX;
  /// The chunk that the outermost sweeps should have room for, and the chunk for those inside.
  std::int64_t chunk = 1;
  std::int64_t inner_chunk = 1;
  /// A body that needs more than this is planned in turn: it recomputes, or splits another index.
  std::int64_t body_limit = INT64_MAX;
  bool split_batch = true;
  bool spill = false;  // kept values may lie in files
  /// The batch has no sweep, and the whole graph is planned as one chunk's body would be.
  bool one_chunk = false;
  bool sink = false;  // see sink.h
  /// By position, the leaves that lie outside the budget, if any do.
  std::vector<bool> spilled_leaves;
  /// If set, the graph runs in layers that need so many bytes of those, which come out of `room`.
  std::optional<std::int64_t> layer_limit;
};

struct Scheduled {
  Graph graph;
  std::int64_t peak = 0;  // estimated, and above the room if that is out of reach
  double seconds = 0;
  std::int64_t largest_body = 0;  // before any planning of bodies
  std::int64_t longest_extent = 0;
  bool keeps_all = true;  // the room asked for nothing
};

/// Splits a differentiated graph along the batch, and chooses what to keep. The result has the same
/// leaves, and computes the same results.
Scheduled schedule(const Graph& graph, const Strategy& strategy);

/// The same for the body of an outermost sweep: it recomputes, or splits another index.
Scheduled schedule_body(const Graph& body, const Strategy& strategy);

}  // namespace koila
