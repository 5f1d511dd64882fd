#include "compiler/import/context/axis_tracker.h"

#include <algorithm>

#include "compiler/ir/operator.h"

namespace koila {

void AxisTracker::start(const Graph& graph, ValueId value, int dim) {
  cuts_[value] = {dim, {1, graph.type(value).shape[dim], 1}};
}

AxisTracker::Step AxisTracker::follow(const Graph& graph, const Node& node) {
  if (std::ranges::none_of(node.operands, [&](ValueId x) { return cuts_.contains(x); })) {
    return Step::apart;
  }
  const Factors factors = factors_of(graph, node);
  std::optional<Split> split;
  for (std::size_t i = 0; i < node.operands.size(); ++i) {
    const std::optional<Cut> cut = cut_of(node.operands[i]);
    if (!cut) continue;
    const std::optional<Split> own = split_for(factors, factors.operands[i], *cut);
    if (!own || (split && split != own)) return Step::mixes;
    split = own;
  }
  if (factors.factors[split->factor].kind == Factor::Kind::reduce) return Step::reduces;
  for (std::size_t i = 0; i < node.results.size(); ++i) {
    if (const auto cut = cut_by(factors, factors.results[i], *split)) cuts_[node.results[i]] = *cut;
  }
  return Step::along;
}

std::optional<Cut> AxisTracker::cut_of(ValueId value) const {
  const auto found = cuts_.find(value);
  return found == cuts_.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace koila
