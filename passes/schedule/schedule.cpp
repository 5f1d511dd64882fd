#include "passes/schedule/schedule.h"

#include <algorithm>
#include <span>

#include "compiler/ir/operator.h"
#include "passes/schedule/emit.h"
#include "passes/schedule/indices.h"
#include "passes/schedule/recompute.h"
#include "passes/schedule/sink.h"

namespace koila {
namespace {

struct Searched {
  Residency residency;
  Scheduled figures;
};

Searched search(const Dataflow& flow, const Splitting& splitting, const Strategy& strategy,
                double seconds_to_beat = HUGE_VAL) {
  WeightNeeds needs;
  std::vector<int> layers;
  if (const auto limit = strategy.layer_limit) {
    needs = spilled_needs(flow, splitting, strategy.spilled_leaves, *limit);
    layers = layers_of(flow, splitting, needs, *limit);
  }
  Residency residency(flow, splitting, make_regions(flow, splitting, layers),
                      {strategy.cost_model, strategy.chunk, strategy.body_limit, strategy.spill,
                       strategy.spilled_leaves, std::move(needs)});
  recompute_cheap_values(residency);
  Scheduled figures{.keeps_all = residency.peak() <= strategy.room};
  recompute_to_fit(residency, strategy.room, seconds_to_beat);
  figures.peak = residency.peak();
  figures.seconds = residency.seconds();
  for (std::size_t s = 0; s < residency.regions().size(); ++s) {
    if (const auto& extent = residency.regions()[s].extent) {
      figures.largest_body = std::max(figures.largest_body, residency.body_bytes(s));
      figures.longest_extent = std::max(figures.longest_extent, flow.hint(*extent));
    }
  }
  return {std::move(residency), std::move(figures)};
}

/// A body that fits still does well not to hold what is free to make again.
Graph tidy_body(const Graph& body, const CostModel& cost_model) {
  const Dataflow flow(body);
  const Splitting whole = propagate(flow, {});
  Residency residency(flow, whole, make_regions(flow, whole), {cost_model});
  recompute_cheap_values(residency);
  return emit(residency, 0, 1, {});
}

Scheduled plan_body(const Graph& body, Strategy strategy, int depth);

Scheduled plan_block(const Searched& searched, const Strategy& strategy, int depth) {
  const Residency& residency = searched.residency;
  Scheduled result = searched.figures;
  // No body needs to go below a peak that stands elsewhere.
  const std::int64_t ceiling = std::max(strategy.room, result.peak);
  result.graph = emit(residency, depth, strategy.chunk, [&](const Graph& body, std::size_t region) {
    Strategy inner = strategy;
    inner.spilled_leaves.clear();
    inner.layer_limit.reset();
    inner.room = ceiling - residency.kept_bytes(region);
    if (residency.body_bytes(region) <= inner.room) return tidy_body(body, strategy.cost_model);
    Scheduled planned = plan_body(body, inner, depth + 1);
    result.keeps_all = false;
    result.peak = std::max(result.peak, residency.kept_bytes(region) + planned.peak);
    return std::move(planned.graph);
  });
  return result;
}

/// The fastest of recomputing and splitting again that fits, or else the smallest.
Scheduled plan_body(const Graph& body, Strategy strategy, int depth) {
  const Dataflow flow(body);
  std::vector<Splitting> splittings{propagate(flow, {})};
  if (depth < kMaxSweepDepth)
    std::ranges::move(inner_splittings(flow, depth), std::back_inserter(splittings));
  if (strategy.sink) {
    for (Splitting& splitting : splittings) sink(flow, splitting);
  }
  strategy.chunk = strategy.inner_chunk;
  strategy.body_limit = INT64_MAX;

  const auto rank = [&](const Searched& one) {
    return std::pair(std::max(one.figures.peak, strategy.room), one.figures.seconds);
  };
  Searched best = search(flow, splittings[0], strategy);
  for (const Splitting& splitting : std::span(splittings).subspan(1)) {
    const bool fits = best.figures.peak <= strategy.room;
    Searched other = search(flow, splitting, strategy, fits ? best.figures.seconds : HUGE_VAL);
    if (rank(other) < rank(best)) best = std::move(other);
  }
  if (best.figures.peak > strategy.room && depth + 1 < kMaxSweepDepth) {
    strategy.body_limit = strategy.room / 2;
    if (best.figures.largest_body > strategy.body_limit)
      best = search(flow, best.residency.splitting(), strategy);
  }
  return plan_block(best, strategy, depth);
}

}  // namespace

Scheduled schedule_body(const Graph& body, const Strategy& strategy) {
  return plan_body(body, strategy, 1);
}

Scheduled schedule(const Graph& graph, const Strategy& strategy) {
  const Dataflow flow(graph);
  const std::vector<Seed> seeds = strategy.split_batch ? batch_seeds(graph) : std::vector<Seed>{};
  // With no batch to split, the whole graph is like one chunk's body.
  if (strategy.one_chunk ||
      (seeds.empty() && strategy.split_batch && strategy.body_limit != INT64_MAX))
    return plan_body(graph, strategy, 0);
  Splitting splitting = seeds.empty() ? propagate(flow, {}) : propagate_batch(flow, /*picks=*/true);
  if (strategy.sink) sink(flow, splitting);
  for (const Node& node : graph.nodes) {
    if (seeds.empty() || !node.op->per_chunk) continue;
    if (const auto cut = cut_of(flow, splitting, node.results[0]); !cut || cut->dim != 0) {
      fail("--batchnorm ghost: the samples at ", label(node), " cannot be taken in chunks");
    }
  }
  Scheduled result = plan_block(search(flow, splitting, strategy), strategy, 0);
  if (seeds.empty()) result.largest_body = result.peak;
  return result;
}

}  // namespace koila
