#include "passes/schedule/interchange.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

#include "compiler/ir/operator.h"
#include "compiler/ops/effects.h"

namespace koila {
namespace {

/// A weight is negligible if so many like it fit the limit.
constexpr std::int64_t kNegligibleNeeds = 1024;
/// The most nodes with needs in one layer, which keeps the search linear.
constexpr std::size_t kLongestLayer = 256;
/// A layer that takes the whole limit costs as much as moving this share of it once more, since it
/// leaves no room for values and for the next layer's weights.
constexpr double kCrowding = 0.1;

std::int64_t total_bytes(const Dataflow& flow, const std::vector<ValueId>& values) {
  std::int64_t bytes = 0;
  for (const ValueId id : values) bytes += flow.bytes(id);
  return bytes;
}

/// For a cut before each node, the bytes of the split values that it parts from a nearby reader.
/// A reader further on, as in the backward pass, is parted from them wherever the cuts are.
std::vector<double> widths_of(const Dataflow& flow, const Splitting& splitting,
                              const WeightNeeds& needs, std::int64_t limit) {
  std::vector<double> before(flow.size() + 1);  // the needs of all earlier nodes
  for (NodeIndex n = 0; n < flow.size(); ++n)
    before[n + 1] = before[n] + static_cast<double>(total_bytes(flow, needs[n]));
  std::vector<NodeIndex> last(flow.graph().types.size());
  std::vector<double> widths(flow.size() + 1);
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    for (const Read& read : splitting.reads[n]) {
      if (!read.value || !splitting.splits[read.producer] ||
          before[n] - before[read.producer + 1] > static_cast<double>(limit)) {
        continue;
      }
      NodeIndex& reader = last[index(*read.value)];
      const auto bytes = static_cast<double>(flow.bytes(*read.value));
      widths[std::max(reader, read.producer) + 1] += bytes;
      widths[n + 1] -= bytes;
      reader = n;
    }
  }
  std::partial_sum(widths.begin(), widths.end(), widths.begin());
  return widths;
}

/// The node whose chunks a store takes as they come, or else the node itself.
NodeIndex with_its_producer(const Dataflow& flow, const Splitting& splitting, NodeIndex n) {
  if (!merge_of(flow.node(n)) || !splitting.splits[n]) return n;
  const auto producer = flow.producer(flow.root(flow.node(n).operands[1]));
  return producer && splitting.splits[*producer] ? *producer : n;
}

}  // namespace

WeightNeeds spilled_needs(const Dataflow& flow, const Splitting& splitting,
                          const std::vector<bool>& spilled, std::int64_t limit) {
  std::vector<bool> counts(flow.graph().types.size());
  for (std::size_t i = 0; i < spilled.size(); ++i) {
    const ValueId id = flow.graph().leaves[i].value;
    counts[index(id)] = spilled[i] && flow.bytes(id) > limit / kNegligibleNeeds;
  }
  WeightNeeds needs(flow.size());
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    const Node& node = flow.node(n);
    std::vector<ValueId>& own = needs[with_its_producer(flow, splitting, n)];
    for (std::size_t i = 0; i < node.operands.size() && !node.op->is_free(); ++i) {
      const ValueId root = flow.root(node.operands[i]);
      const auto& split = splitting.splits[n];
      const auto producer = flow.producer(root);
      if (producer && splitting.is_sunk(*producer)) {
        own.insert(own.end(), needs[*producer].begin(), needs[*producer].end());
      } else if (counts[index(root)] &&
                 !(split && cut_by(flow.factors(n), flow.factors(n).operands[i], *split))) {
        own.push_back(root);
      }
    }
    std::ranges::sort(own);
    own.erase(std::ranges::unique(own).begin(), own.end());
  }
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    if (splitting.is_sunk(n)) needs[n].clear();
  }
  return needs;
}

std::vector<int> layers_of(const Dataflow& flow, const Splitting& splitting,
                           const WeightNeeds& needs, std::int64_t limit) {
  // Between two nodes with needs, only the narrowest place is worth a cut.
  struct Place {
    NodeIndex cut = 0;  // before this node
    NodeIndex needy = 0;
    double cost = 0;  // of the best layers before the cut
    std::size_t previous = 0;
  };
  const std::vector<double> widths = widths_of(flow, splitting, needs, limit);
  std::vector<Place> places;
  for (NodeIndex n = 0, narrowest = 0; n < flow.size(); ++n) {
    if (!places.empty() && widths[n] < widths[narrowest]) narrowest = n;
    if (needs[n].empty() || !splitting.splits[n]) continue;
    places.push_back({narrowest, n});
    narrowest = n + 1;
  }
  places.push_back({flow.size(), flow.size()});

  for (std::size_t end = 1; end < places.size(); ++end) {
    Place& place = places[end];
    place.cost = std::numeric_limits<double>::infinity();
    std::set<ValueId> held;
    double bytes = 0;
    for (std::size_t length = 1; length <= end && length <= kLongestLayer; ++length) {
      const std::size_t first = end - length;
      for (const ValueId id : needs[places[first].needy])
        bytes += held.insert(id).second ? static_cast<double>(flow.bytes(id)) : 0;
      const double share = bytes / static_cast<double>(std::max<std::int64_t>(limit, 1));
      if (share > 1 && first + 1 < end) break;
      const double cost =
          places[first].cost + (bytes * (1 + (kCrowding * share))) + widths[place.cut];
      if (cost < place.cost) place = {place.cut, place.needy, cost, first};
    }
  }

  std::vector<int> layers(flow.size());
  for (std::size_t i = places.back().previous; i > 0; i = places[i].previous)
    layers[places[i].cut] = 1;
  std::partial_sum(layers.begin(), layers.end(), layers.begin());
  for (NodeIndex n = 0; n < flow.size(); ++n)
    layers[n] = layers[with_its_producer(flow, splitting, n)];
  return layers;
}

}  // namespace koila
