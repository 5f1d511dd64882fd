#pragma once

#include <functional>

#include "passes/schedule/residency.h"

namespace koila {

/// Turns a sweep's body into the graph that runs in its place, with the same leaves.
using BodyPlanner = std::function<Graph(const Graph& body, std::size_t region)>;

/// Writes the regions out as a graph with the same leaves. Each sweep becomes a koila::sweep, whose
/// body is the chunk's form of its nodes, and which fills a koila::empty for each value that it
/// keeps. `depth` sweeps stand around this graph, and `chunk` is the bodies' hint for their length.
Graph emit(const Residency& residency, int depth, std::int64_t chunk, const BodyPlanner& plan_body);

}  // namespace koila
