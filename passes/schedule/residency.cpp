#include "passes/schedule/residency.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "compiler/ir/operator.h"
#include "passes/schedule/halos.h"
#include "runtime/plan/role.h"

namespace koila {
namespace {

void toggle_in(std::vector<std::size_t>& sorted, std::size_t item) {
  const auto place = std::ranges::lower_bound(sorted, item);
  if (place != sorted.end() && *place == item) {
    sorted.erase(place);
  } else {
    sorted.insert(place, item);
  }
}

void drop_repeats(std::vector<std::size_t>& items) {
  std::ranges::sort(items);
  items.erase(std::ranges::unique(items).begin(), items.end());
}

/// The span of the latest run that a read in `region` can use.
auto& latest(auto& spans, std::size_t region, bool local) {
  const auto after =
      std::ranges::lower_bound(spans, local ? region + 1 : region, {}, &Residency::Span::first);
  if (after == spans.begin()) fail("the planner ran a node before its operand");
  return *(after - 1);
}

}  // namespace

Residency::Residency(const Dataflow& flow, const Splitting& splitting, std::vector<Region> regions,
                     const Assumptions& assumptions)
    : flow_(&flow),
      splitting_(&splitting),
      regions_(std::move(regions)),
      assumptions_(assumptions),
      partial_(flow.graph().types.size()),
      readers_(partial_.size()),
      costs_(flow.size()),
      spilled_(flow.size()),
      repeatable_(flow.size()),
      runs_(flow.size()),
      spans_(partial_.size()),
      zones_(partial_.size()),
      bytes_(regions_.size()),
      bodies_(regions_.size()),
      weights_(regions_.size()),
      staged_(regions_.size()),
      overlaps_(regions_.size()),
      live_(partial_.size()) {
  for (std::size_t s = 0; s < regions_.size(); ++s) {
    const auto& extent = regions_[s].extent;
    extents_.push_back(extent ? std::max<std::int64_t>(flow.hint(*extent), 1) : 0);
    for (const NodeIndex n : std::exchange(regions_[s].nodes, {})) {
      costs_[n] = cost_of(n);
      for (const ValueId result : flow.node(n).results) {
        values_.push_back(result);
        partial_[index(result)] = extent && !cut_of(flow, splitting, result);
      }
      const Node& node = flow.node(n);
      repeatable_[n] = !node.op->has_effect() && !node.pinned && !partial_[index(node.results[0])];
      for (const Read& read : splitting.reads[n]) {
        if (read.value) readers_[index(*read.value)].push_back({n, read.local});
      }
      toggle({n, s});
    }
  }
  settle(false);
  measure();
  hold_results();
  if (!assumptions_.needs.empty()) stage_weights();
}

void Residency::stage_weights() {
  for (std::size_t s = 0; s < regions_.size(); ++s) {
    std::set<ValueId> weights;
    for (const NodeIndex n : regions_[s].nodes)
      weights.insert(assumptions_.needs[n].begin(), assumptions_.needs[n].end());
    weights_[s] = {weights.begin(), weights.end()};
    for (const ValueId id : weights) {
      bytes_.add(s, s, flow_->bytes(id));
      seconds_ +=
          static_cast<double>(flow_->bytes(id)) / assumptions_.cost_model.spill_bytes_per_second;
    }
  }
}

bool Residency::can_run(const Run& run) const {
  return assumptions_.needs.empty() || extents_[run.region] == 0 ||
         std::ranges::includes(weights_[run.region], assumptions_.needs[run.node]);
}

/// A step's results are allocated when they are first written, and stay.
void Residency::hold_results() {
  std::vector<bool> waiting(partial_.size());
  for (const Leaf& leaf : flow_->graph().leaves) waiting[index(leaf.value)] = is_result(leaf.role);
  for (std::size_t i = 0; i < assumptions_.spilled_leaves.size(); ++i) {
    if (assumptions_.spilled_leaves[i]) waiting[index(flow_->graph().leaves[i].value)] = false;
  }
  for (std::size_t s = 0; s < regions_.size(); ++s) {
    for (const NodeIndex n : regions_[s].nodes) {
      if (flow_->node(n).op->writes == 0) continue;
      const ValueId target = flow_->root(flow_->node(n).operands[0]);
      if (waiting[index(target)]) bytes_.add(s, regions_.size() - 1, flow_->bytes(target));
      waiting[index(target)] = false;
    }
  }
}

Residency::Cost Residency::cost_of(NodeIndex n) const {
  const Node& node = flow_->node(n);
  const Factors& factors = flow_->factors(n);
  const CostModel& cost_model = assumptions_.cost_model;
  const auto& split = splitting_->splits[n];
  Cost cost{flow_->arithmetic_seconds(n, cost_model), cost_model.call_seconds};

  // Pointwise nodes share a loop with their neighbours, and with it most of their traffic.
  const double share = node.op->is_pointwise() ? 0.3 : 1;
  const auto touch = [&](ValueId id, const DimFactors& dims) {
    const double bytes =
        share * static_cast<double>(std::min(flow_->bytes(id), flow_->bytes(flow_->root(id))));
    if (split && !cut_by(factors, dims, *split)) {
      cost.each_chunk += bytes / cost_model.memory_bytes_per_second;
    } else {
      cost.once += bytes / cost_model.cache_bytes_per_second;
    }
  };
  for (std::size_t i = 0; i < node.operands.size(); ++i)
    touch(node.operands[i], factors.operands[i]);
  for (std::size_t i = 0; i < node.results.size(); ++i) touch(node.results[i], factors.results[i]);
  return cost;
}

double Residency::seconds(const Run& run) const {
  if (run.region == kSpill) {
    double bytes = 0;
    for (const ValueId result : flow_->node(run.node).results)
      bytes += static_cast<double>(flow_->bytes(result));
    return 2 * bytes / assumptions_.cost_model.spill_bytes_per_second;
  }
  const std::int64_t extent = std::max<std::int64_t>(extents_[run.region], 1);
  const std::int64_t chunks = ((extent - 1) / assumptions_.chunk) + 1;
  return costs_[run.node].once + (costs_[run.node].each_chunk * static_cast<double>(chunks));
}

std::size_t Residency::zone_of(std::size_t region) const { return region * 64 / regions_.size(); }

std::vector<ValueId> Residency::held_at(std::size_t region) const {
  const auto covers = [&](const Span& span) {
    return span.first <= region && region <= span.last && span.first < span.last;
  };
  const std::uint64_t zone = std::uint64_t{1} << zone_of(region);
  std::vector<ValueId> held;
  for (const ValueId id : values_) {
    if ((zones_[index(id)] & zone) != 0 && std::ranges::any_of(spans_[index(id)], covers))
      held.push_back(id);
  }
  return held;
}

bool Residency::can_spill(NodeIndex n) const {
  const auto in_chunks = [&](ValueId result) {
    return !partial_[index(result)] &&
           (!assumptions_.needs.empty() ||
            std::ranges::all_of(readers_[index(result)], &Reader::local));
  };
  return assumptions_.spill && splitting_->splits[n] &&
         std::ranges::all_of(flow_->node(n).results, in_chunks);
}

Residency::Span Residency::source(ValueId id, std::size_t region, bool local) const {
  return latest(spans_[index(id)], region, local);
}

std::optional<std::pair<std::size_t, bool>> Residency::next_read(ValueId id,
                                                                 std::size_t region) const {
  std::optional<std::pair<std::size_t, bool>> next;  // a barrier sorts before a local read
  for (const Reader& reader : readers_[index(id)]) {
    const auto run = std::ranges::lower_bound(runs_[reader.node], region);
    if (run == runs_[reader.node].end()) continue;
    if (const std::pair own{*run, reader.local}; !next || own < *next) next = own;
  }
  return next;
}

std::int64_t Residency::limited_body(std::size_t region) const {
  return extents_[region] > 0 ? std::min(bodies_[region], assumptions_.body_limit)
                              : bodies_[region];
}

std::int64_t Residency::kept_bytes(std::size_t region) const {
  return bytes(region) - limited_body(region);
}

void Residency::toggle(const Run& run) {
  if (run.region == kSpill) {
    const auto& results = flow_->node(run.node).results;
    for (const ValueId result : results) count(result, spans_[index(result)], {}, -1);
    spilled_[run.node] = !spilled_[run.node];
    for (const ValueId result : results) count(result, spans_[index(result)], {}, 1);
    return;
  }
  const bool present = std::ranges::binary_search(runs_[run.node], run.region);
  toggle_in(runs_[run.node], run.region);
  toggle_in(regions_[run.region].nodes, run.node);
  seconds_ += present ? -seconds(run) : seconds(run);
  stale_regions_.push_back(run.region);
  stale_nodes_.push_back(run.node);
  for (const Read& read : splitting_->reads[run.node]) stale_nodes_.push_back(read.producer);
}

void Residency::change(const Run& run) {
  journal_.push_back(run);
  toggle(run);
}

void Residency::add(const std::vector<Run>& runs) {
  add_unmeasured(runs);
  measure();
}

void Residency::add_unmeasured(const std::vector<Run>& runs) {
  for (const Run& run : runs) {
    if (!std::ranges::binary_search(runs_[run.node], run.region)) change(run);
  }
  settle(true);
}

void Residency::remove(const Run& run) {
  change(run);
  settle(true);
  measure();
}

void Residency::undo(std::size_t mark) {
  for (; journal_.size() > mark; journal_.pop_back()) toggle(journal_.back());
  settle(false);
  measure();
}

void Residency::settle(bool prune) {
  while (!stale_nodes_.empty()) {
    std::vector<NodeIndex> nodes = std::exchange(stale_nodes_, {});
    drop_repeats(nodes);
    for (const NodeIndex n : nodes) {
      const Node& node = flow_->node(n);
      for (const ValueId result : node.results) update(result);
      if (!prune || node.op->has_effect()) continue;
      const std::vector<std::size_t>& runs = runs_[n];
      for (std::size_t i = runs.size(); i-- > 0;) {
        const auto is_read = [&](ValueId result) {
          if (spans_[index(result)][i].last > runs[i]) return true;
          return std::ranges::any_of(readers_[index(result)], [&](const Reader& reader) {
            return reader.local && std::ranges::binary_search(runs_[reader.node], runs[i]);
          });
        };
        if (std::ranges::none_of(node.results, is_read)) change({n, runs[i]});
      }
    }
  }
}

void Residency::measure() {
  drop_repeats(stale_regions_);
  for (const std::size_t region : std::exchange(stale_regions_, {})) measure(region);
}

std::int64_t Residency::measure_staged(std::size_t region) const {
  std::set<ValueId> values;
  for (const NodeIndex n : regions_[region].nodes) {
    for (const Read& read : splitting_->reads[n]) {
      if (read.value && !read.local && spilled_[read.producer]) values.insert(*read.value);
    }
  }
  std::int64_t bytes = 0;
  for (const ValueId id : values) bytes += flow_->bytes(id);
  return bytes;
}

void Residency::measure(std::size_t region) {
  if (!assumptions_.needs.empty()) {
    const std::int64_t staged = measure_staged(region);
    bytes_.add(region, region, staged - std::exchange(staged_[region], staged));
  }
  const Halos halos = halos_of(*splitting_, regions_[region].nodes);
  const std::int64_t before = limited_body(region);
  bodies_[region] = measure_body(region, halos);
  if (limited_body(region) != before) bytes_.add(region, region, limited_body(region) - before);
  const auto chunk =
      static_cast<double>(splitting_->grain * std::min(assumptions_.chunk, extents_[region]));
  double overlap = 0;
  for (const auto& [n, halo] : halos)
    overlap += costs_[n].once * static_cast<double>(halo.before + halo.after) / chunk;
  seconds_ += overlap - std::exchange(overlaps_[region], overlap);
}

void Residency::update(ValueId id) {
  const auto& runs = runs_[flow_->producer(id).value_or(0)];
  std::vector<Span> spans;
  spans.reserve(runs.size());
  for (const std::size_t region : runs) spans.push_back({region, region});
  for (const Reader& reader : readers_[index(id)]) {
    for (const std::size_t region : runs_[reader.node]) {
      Span& span = latest(spans, region, reader.local);
      span.last = std::max(span.last, region);
    }
  }

  if (spans == spans_[index(id)]) return;
  count(id, spans_[index(id)], spans, -1);
  count(id, spans, spans_[index(id)], 1);
  std::uint64_t& zones = zones_[index(id)] = 0;
  for (const Span& span : spans) {
    if (span.last > span.first)
      zones |= (UINT64_MAX << zone_of(span.first)) & (UINT64_MAX >> (63 - zone_of(span.last)));
  }
  spans_[index(id)] = std::move(spans);
}

/// Adds what holding a value for these spans costs, or takes it away.
void Residency::count(ValueId id, const std::vector<Span>& spans, const std::vector<Span>& except,
                      int sign) {
  const std::int64_t bytes = sign * flow_->bytes(id);
  const bool spilled = spilled_[flow_->producer(id).value_or(0)];
  const CostModel& cost_model = assumptions_.cost_model;
  for (const Span& span : spans) {
    const auto other = std::ranges::lower_bound(except, span.first, {}, &Span::first);
    if (span.last == span.first || (other != except.end() && *other == span)) continue;
    if (!spilled) bytes_.add(span.first, span.last, bytes);
    if (extents_[span.first] > 0) {
      seconds_ +=
          2 * static_cast<double>(bytes) /
          (spilled ? cost_model.spill_bytes_per_second : cost_model.memory_bytes_per_second);
    }
    // A body is the same however long its values are kept.
    const bool moved =
        other != except.end() && other->first == span.first && other->last > span.first;
    if (!moved) stale_regions_.push_back(span.first);
    for (std::size_t s = span.first; s <= span.last && spilled; ++s) {
      if (extents_[s] > 0 || !assumptions_.needs.empty()) stale_regions_.push_back(s);
    }
  }
}

std::int64_t Residency::chunk_bytes(ValueId id, std::size_t region, const Halos& halos) const {
  const NodeIndex producer = flow_->producer(id).value_or(0);
  const auto halo = halos.find(producer);
  // A kept value is written in place unless it has a halo, and a partial one is added in place.
  const bool in_place =
      !spilled_[producer] && halo == halos.end() && source(id, region, true).last > region;
  if (partial_[index(id)] || in_place) return 0;
  const std::int64_t extent = extents_[region];
  if (extent == 0) return flow_->bytes(id);
  const std::int64_t step = flow_->bytes(id) / extent;
  const std::int64_t beyond = halo == halos.end() ? 0 : halo->second.before + halo->second.after;
  return (step * std::min(extent, assumptions_.chunk)) + (step / splitting_->grain * beyond);
}

/// Walks backwards, so that a value comes to life at its last reader.
std::int64_t Residency::measure_body(std::size_t region, const Halos& halos) {
  std::int64_t live = 0;
  std::int64_t peak = 0;
  const auto revive = [&](ValueId id) {
    std::int64_t& own = live_[index(id)];
    if (own > 0) return;
    own = chunk_bytes(id, region, halos) + 1;
    live += own - 1;
  };
  for (const NodeIndex n : std::views::reverse(regions_[region].nodes)) {
    const Node& node = flow_->node(n);
    const std::int64_t surviving = live;
    std::int64_t fetched = splitting_->sunk.empty() ? 0 : splitting_->sunk_bytes[n];
    for (const ValueId result : node.results) revive(result);
    for (const Read& read : splitting_->reads[n]) {
      if (!read.value) continue;
      if (!std::ranges::binary_search(runs_[read.producer], region)) {
        if (spilled_[read.producer] && read.local)
          fetched += chunk_bytes(*read.value, region, halos);
      } else if (read.local) {
        revive(*read.value);
      }
    }
    const bool in_place = node.op->is_pointwise() || node.op->overwrites;
    peak = std::max(peak, fetched + (in_place ? surviving : live));
    for (const ValueId result : node.results) live -= std::exchange(live_[index(result)], 0) - 1;
  }
  return peak;
}

}  // namespace koila
