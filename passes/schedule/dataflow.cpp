#include "passes/schedule/dataflow.h"

#include <algorithm>
#include <ranges>
#include <unordered_map>

#include "compiler/ir/operator.h"

namespace koila {
namespace {

bool alike(const Graph& graph, const Node& a, const Node& b) {
  const auto same_type = [&](ValueId x, ValueId y) { return graph.type(x) == graph.type(y); };
  return a.op == b.op && a.attributes == b.attributes &&
         std::ranges::equal(a.operands, b.operands, same_type) &&
         std::ranges::equal(a.results, b.results, same_type);
}

}  // namespace

Dataflow::Dataflow(const Graph& graph)
    : graph_(&graph),
      hints_(hints_of(graph)),
      producers_(producers_of(graph)),
      reader_counts_(graph.types.size()),
      roots_(graph.types.size()),
      bytes_(graph.types.size()) {
  const auto add = [&](ValueId id, ValueId root) {
    roots_[index(id)] = root;
    bytes_[index(id)] = hint(bytes_of(graph.type(id)));
  };
  for (const Leaf& leaf : graph.leaves) add(leaf.value, leaf.value);
  // The latest node with each hash: repeated layers have few distinct nodes.
  std::unordered_map<std::size_t, NodeIndex> latest;
  factors_.reserve(size());
  for (const Node& node : graph.nodes) {
    std::size_t hash = std::hash<const Operator*>()(node.op);
    for (const ValueId operand : node.operands) ++reader_counts_[index(operand)];
    for (const ValueId result : node.results)
      add(result, node.op->view ? root(node.operands[0]) : result);
    for (const auto* values : {&node.operands, &node.results}) {
      for (const ValueId id : *values) {
        for (const Size& dim : graph.type(id).shape) hash = (hash * 1'000'003) + hint(dim);
      }
    }
    NodeIndex& twin = latest.try_emplace(hash, factors_.size()).first->second;
    if (twin < factors_.size() && alike(graph, node, graph.nodes[twin])) {
      factors_.push_back(factors_[twin]);
    } else {
      twin = factors_.size();
      factors_.push_back(std::make_shared<const Factors>(factors_of(graph, node)));
    }
  }
}

double Dataflow::arithmetic_seconds(NodeIndex n, const CostModel& cost_model) const {
  const Node& own = node(n);
  if (!own.op->flops) return 0;
  const Signature signature(graph(), own);
  return cost_model.arithmetic_seconds({own.op->name,
                                        own.operands.empty() ? DType::f32 : signature.in(0).dtype,
                                        static_cast<double>(hint(own.op->flops(signature)))});
}

const DimFactors& Dataflow::result_factors(NodeIndex producer, ValueId id) const {
  const auto& results = node(producer).results;
  return factors(producer).results[std::ranges::find(results, id) - results.begin()];
}

std::optional<Cut> Dataflow::to_root(ValueId id, Cut cut) const {
  for (auto view = producer(id); view && id != root(id); view = producer(id)) {
    const Factors& own = factors(*view);
    const auto split = split_for(own, result_factors(*view, id), cut);
    const auto below = split ? cut_by(own, own.operands[0], *split) : std::nullopt;
    if (!below) return std::nullopt;
    cut = *below;
    id = node(*view).operands[0];
  }
  return cut;
}

std::optional<Cut> Dataflow::from_root(ValueId id, const Cut& cut) const {
  std::vector<std::pair<NodeIndex, ValueId>> chain;
  for (auto view = producer(id); view && id != root(id); view = producer(id)) {
    chain.emplace_back(*view, id);
    id = node(*view).operands[0];
  }
  std::optional<Cut> current = cut;
  for (const auto& [view, result] : std::views::reverse(chain)) {
    const Factors& own = factors(view);
    const auto split = current ? split_for(own, own.operands[0], *current) : std::nullopt;
    current = split ? cut_by(own, result_factors(view, result), *split) : std::nullopt;
  }
  return current;
}

}  // namespace koila
