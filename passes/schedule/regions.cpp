#include "passes/schedule/regions.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

#include "compiler/ir/operator.h"
#include "compiler/ops/effects.h"

namespace koila {
namespace {

/// Whole nodes run in even slots, and sweeps in the odd ones between them.
using Slots = std::vector<int>;
constexpr int kNever = std::numeric_limits<int>::max();

class Levels {
 public:
  Levels(const Dataflow& flow, const Splitting& splitting) : flow_(flow), splitting_(splitting) {}

  [[nodiscard]] Slots slots(const std::vector<int>& layers) const {
    Slots earliest(flow_.size());
    std::map<int, std::pair<int, int>> bounds;  // each layer's first and last sweep
    int highest = -1;
    for (NodeIndex n = 0; n < flow_.size(); ++n) {
      earliest[n] = soonest(n, earliest);
      if (layers.empty() || !is_split(n)) continue;
      auto& [first, last] = bounds.try_emplace(layers[n], highest + 2, 0).first->second;
      earliest[n] = std::max(earliest[n], first);
      last = std::max(last, earliest[n]);
      highest = std::max(highest, last);
    }

    // First the gradients and all that they need. The loss and other results then follow that work
    // wherever it went, so that they cause no forward pass of their own.
    Slots placed(flow_.size(), kNever);
    for (NodeIndex n = 0; n < flow_.size(); ++n) {
      if (flow_.node(n).op->has_effect() &&
          merge_of(flow_.node(n)).value_or(Sink::assign) != Sink::assign) {
        placed[n] = earliest[n];
      } else if (!layers.empty() && is_split(n) && !flow_.node(n).op->has_effect()) {
        placed[n] = bounds.at(layers[n]).second;
      }
    }
    delay(placed);
    Slots following = placed;
    for (NodeIndex n = 0; n < flow_.size(); ++n) {
      if (placed[n] != kNever) continue;
      following[n] = soonest(n, following);
      if (flow_.node(n).op->has_effect()) placed[n] = following[n];
    }
    delay(placed);
    return placed;
  }

  [[nodiscard]] bool is_barrier(const Read& read) const {
    return (!read.local || read.waits) && is_split(read.producer);
  }

 private:
  [[nodiscard]] bool is_split(NodeIndex n) const { return splitting_.splits[n].has_value(); }
  [[nodiscard]] int misfit(NodeIndex n, int slot) const {
    return (slot % 2 != 0) != is_split(n) ? 1 : 0;
  }

  [[nodiscard]] int soonest(NodeIndex n, const Slots& slots) const {
    int slot = 0;
    for (const Read& read : splitting_.reads[n]) {
      slot = std::max(slot, slots[read.producer] + (is_barrier(read) ? 1 : 0));
    }
    return slot + misfit(n, slot);
  }

  /// Puts each node that a placed one needs in the last slot that serves them all.
  void delay(Slots& slots) const {
    for (NodeIndex n = flow_.size(); n-- > 0;) {
      if (slots[n] == kNever) continue;
      for (const Read& read : splitting_.reads[n]) {
        const int slot = slots[n] - (is_barrier(read) ? 1 : 0);
        slots[read.producer] = std::min(slots[read.producer], slot - misfit(read.producer, slot));
      }
    }
  }

  const Dataflow& flow_;
  const Splitting& splitting_;
};

/// For each node, the first node of its region.
std::vector<NodeIndex> components_of(const Splitting& splitting, const Slots& slots) {
  std::vector<NodeIndex> parent(slots.size());
  std::iota(parent.begin(), parent.end(), 0);
  const auto find = [&](NodeIndex n) {
    while (parent[n] != n) n = parent[n] = parent[parent[n]];
    return n;
  };
  // Readers of one value share a sweep even if it is made earlier, so that it is fetched once.
  std::map<std::pair<NodeIndex, int>, NodeIndex> first_reader;
  for (NodeIndex n = 0; n < slots.size(); ++n) {
    for (const Read& read : splitting.reads[n]) {
      if (!splitting.splits[n] || !read.local) continue;
      const NodeIndex other =
          slots[read.producer] == slots[n]
              ? read.producer
              : first_reader.try_emplace({read.producer, slots[n]}, n).first->second;
      const NodeIndex a = find(n);
      const NodeIndex b = find(other);
      parent[std::max(a, b)] = std::min(a, b);
    }
  }
  for (NodeIndex n = 0; n < slots.size(); ++n) parent[n] = find(n);
  return parent;
}

std::string title_of(const Node& node) { return label(node).empty() ? node.op->name : label(node); }

std::string describe(const Dataflow& flow, const Splitting& splitting, NodeIndex reader,
                     const Read& read) {
  const std::string& index = splitting.seed_names[splitting.seeds[read.producer]];
  const Node& producer = flow.node(read.producer);
  if (read.waits) {
    return concat(title_of(flow.node(reader)), " reads neighbours along ", index,
                  ", and waits so that halos stay narrow");
  }
  if (read.value && !cut_of(flow, splitting, *read.value)) {
    const std::string& op = producer.op->name;
    return concat(title_of(producer), " needs its ", op.substr(op.rfind(':') + 1),
                  " over the whole of ", index);
  }
  return concat(title_of(flow.node(reader)), " cannot take ", title_of(producer), " in chunks of ",
                index, ": it ", flow.node(reader).op->whole);
}

}  // namespace

std::vector<Region> make_regions(const Dataflow& flow, const Splitting& splitting,
                                 const std::vector<int>& layers) {
  const Levels levels(flow, splitting);
  const Slots slots = levels.slots(layers);
  const std::vector<NodeIndex> components = components_of(splitting, slots);

  // The latest barrier behind each node, looking through whole nodes.
  struct Cause {
    int slot = -1;
    NodeIndex reader = 0;
    Read read;
  };
  std::vector<Cause> causes(flow.size());
  std::map<std::pair<int, NodeIndex>, Region> ordered;
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    if (slots[n] == kNever) continue;
    const auto& split = splitting.splits[n];
    Cause& cause = causes[components[n]];
    for (const Read& read : splitting.reads[n]) {
      Cause own = splitting.splits[read.producer] ? Cause{} : causes[read.producer];
      if (levels.is_barrier(read)) own = {slots[read.producer], n, read};
      if (own.slot > cause.slot) cause = own;
    }
    Region& region = ordered[{slots[n], components[n]}];
    if (split && region.nodes.empty()) {
      region.extent = split->part.extent;
      region.index = splitting.seed_names[splitting.seeds[n]];
    }
    region.nodes.push_back(n);
  }

  std::vector<Region> regions;
  for (auto& [place, region] : ordered) {
    const Cause& cause = causes[place.second];
    if (region.extent && !layers.empty() && place.first > std::max(cause.slot, -1) + 2) {
      region.barrier = concat("the layer at ", title_of(flow.node(place.second)),
                              " takes all chunks at once, so that its weights come in once");
    } else if (region.extent && cause.slot >= 0) {
      region.barrier = describe(flow, splitting, cause.reader, cause.read);
    }
    regions.push_back(std::move(region));
  }
  return regions;
}

}  // namespace koila
