#include "passes/schedule/halos.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "compiler/ir/operator.h"

namespace koila {

const Factor* window_factor(const Dataflow& flow, const Splitting& splitting, NodeIndex n) {
  const auto& split = splitting.splits[n];
  if (!split || split->factor < 0) return nullptr;
  const Factor& factor = flow.factors(n).factors[split->factor];
  return factor.window ? &factor : nullptr;
}

std::int64_t grain_of(const Dataflow& flow, const Splitting& splitting) {
  std::int64_t grain = 1;
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    if (window_factor(flow, splitting, n) != nullptr)
      grain = std::lcm(grain, splitting.splits[n]->part.inner.constant().value());
  }
  return grain;
}

std::int64_t pieces_of(const Part& part, std::int64_t grain) {
  return grain == 1 ? 1 : gcd(grain, part.inner).constant().value_or(1);
}

Halo rounded_up(const Halo& halo, std::int64_t unit) {
  return {(halo.before + unit - 1) / unit * unit, (halo.after + unit - 1) / unit * unit};
}

Halo operator+(const Halo& a, const Halo& b) { return {a.before + b.before, a.after + b.after}; }

Halo operand_halo(const Dataflow& flow, const Splitting& splitting, NodeIndex n, std::size_t i) {
  const Factor* factor = window_factor(flow, splitting, n);
  if (factor == nullptr || i >= factor->haloed) return {};
  const std::int64_t unit = splitting.grain / splitting.splits[n]->part.inner.constant().value();
  return {factor->halo.before * unit, factor->halo.after * unit};
}

std::int64_t halo_unit(const Dataflow& flow, const Splitting& splitting, NodeIndex n,
                       std::size_t i) {
  std::int64_t pieces = splitting.grain;
  ValueId id = flow.node(n).operands[i];
  auto cut = cut_by(flow.factors(n), flow.factors(n).operands[i], splitting.splits[n].value());
  while (pieces > 1) {
    const NodeIndex producer = flow.producer(id).value();
    const Factors& factors = flow.factors(producer);
    const Split split = split_for(factors, flow.result_factors(producer, id), cut.value()).value();
    pieces = std::gcd(pieces, pieces_of(split.part, splitting.grain));
    if (id == flow.root(id)) break;
    cut = cut_by(factors, factors.operands[0], split);
    id = flow.node(producer).operands[0];
  }
  return splitting.grain / pieces;
}

std::unordered_map<NodeIndex, Halo> halos_of(const Splitting& splitting,
                                             const std::vector<NodeIndex>& sweep) {
  std::unordered_map<NodeIndex, Halo> halos;
  if (!splitting.has_halos) return halos;
  for (const NodeIndex n : std::views::reverse(sweep)) {
    const Halo own = halos.contains(n) ? halos[n] : Halo{};
    for (const Read& read : splitting.reads[n]) {
      const Halo needed = rounded_up(own + read.halo, read.unit);
      if (!read.local || needed == Halo{} || !std::ranges::binary_search(sweep, read.producer))
        continue;
      Halo& halo = halos[read.producer];
      halo = {std::max(halo.before, needed.before), std::max(halo.after, needed.after)};
    }
  }
  return halos;
}

bool limit_halos(Splitting& splitting, std::int64_t limit) {
  // For each node, the barriers before it, and the widest chain of halos since the last of them.
  using Depth = std::pair<int, std::int64_t>;
  std::vector<Depth> depths(splitting.reads.size());
  bool changed = false;
  for (NodeIndex n = 0; n < depths.size(); ++n) {
    for (Read& read : splitting.reads[n]) {
      const auto [barriers, before] = depths[read.producer];
      const std::int64_t width = read.halo.before + read.halo.after;
      read.waits = width > 0 && before + width > limit;
      changed = changed || read.waits;
      const bool is_barrier = (read.waits || !read.local) && splitting.splits[read.producer];
      depths[n] = std::max(depths[n],
                           is_barrier ? Depth{barriers + 1, 0} : Depth{barriers, before + width});
    }
  }
  return changed;
}

}  // namespace koila
