#include "passes/transform/pullbacks.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "compiler/ir/operator.h"
#include "compiler/ops/effects.h"
#include "compiler/ops/math.h"
#include "passes/transform/differentiate.h"

namespace koila {
namespace {

using Producers = std::vector<std::optional<std::size_t>>;

/// The nodes on the paths from the pullback's variables to its results, in order.
std::vector<const Node*> nodes_within(const std::vector<Node>& nodes, const Producers& producers,
                                      const Node& pullback, std::unordered_set<ValueId>& varies) {
  const std::size_t count = pullback.results.size();
  std::size_t first = nodes.size();
  std::vector<ValueId> open;
  for (std::size_t i = 0; i < pullback.operands.size(); i += i < count ? 1 : 2) {
    const ValueId operand = pullback.operands[i];
    if (i >= count) open.push_back(operand);
    if (i < count && varies.insert(operand).second)
      first = std::min(first, producers[index(operand)].value());
  }
  std::set<std::size_t> behind;
  while (!open.empty()) {
    const ValueId value = open.back();
    open.pop_back();
    const auto position = producers[index(value)];
    if (!position || *position < first || varies.contains(value)) continue;
    if (behind.insert(*position).second)
      std::ranges::copy(nodes[*position].operands, std::back_inserter(open));
  }
  std::vector<const Node*> within;
  for (const std::size_t position : behind) {
    const Node& node = nodes[position];
    const auto is_varying = [&](ValueId id) { return varies.contains(id); };
    if (node.op->stops_gradient || std::ranges::none_of(node.operands, is_varying)) continue;
    within.push_back(&node);
    varies.insert(node.results.begin(), node.results.end());
  }
  return within;
}

std::vector<Expr> gradients_of(Builder& builder, const std::vector<Node>& nodes,
                               const Producers& producers, const Node& pullback) {
  std::unordered_set<ValueId> varies;
  const std::vector<const Node*> within = nodes_within(nodes, producers, pullback, varies);
  std::unordered_map<ValueId, std::optional<Expr>> totals;
  const auto contribute = [&](ValueId value, Expr gradient) {
    if (!varies.contains(value) || !is_floating(builder[value].dtype())) return;
    const Expr part = sum_to(gradient, builder[value].shape());
    totals[value] = totals[value] ? *totals[value] + part : part;
  };
  builder.set_source(pullback.source, Phase::backward);
  for (std::size_t i = pullback.results.size(); i < pullback.operands.size(); i += 2)
    contribute(pullback.operands[i], builder[pullback.operands[i + 1]]);
  for (const Node* node : std::views::reverse(within)) {
    Gradients known;
    for (const ValueId result : node->results) known.push_back(totals[result]);
    if (std::ranges::none_of(known, &std::optional<Expr>::has_value)) continue;
    if (!node->op->gradient) fail(node->op->name, " at ", pullback.source, " has no gradient");
    const Gradients made = node->op->gradient(Backward(builder, *node, std::move(known)));
    for (std::size_t i = 0; i < std::min(made.size(), node->operands.size()); ++i) {
      if (const auto& gradient = made[i]) contribute(node->operands[i], *gradient);
    }
  }
  std::vector<Expr> gradients;
  for (const ValueId variable : std::span(pullback.operands).first(pullback.results.size()))
    gradients.push_back(totals[variable] ? *totals[variable] : zeros_like(builder[variable]));
  return gradients;
}

}  // namespace

Graph expand_pullbacks(Graph graph) {
  const auto is_variable = [](const Node& node) { return node.op->is(Builtin::variable); };
  if (std::ranges::none_of(graph.nodes, is_variable)) return graph;
  const Producers producers = producers_of(graph);
  const std::vector<Node> nodes = std::exchange(graph.nodes, {});
  Builder builder(graph);
  std::unordered_map<ValueId, ValueId> replaced;
  for (const Node& node : nodes) {
    if (node.op->is(Builtin::pullback)) {
      const std::vector<Expr> gradients = gradients_of(builder, nodes, producers, node);
      for (std::size_t i = 0; i < gradients.size(); ++i) {
        const Type type = builder[node.results[i]].type();
        replaced[node.results[i]] = reshape(cast(gradients[i], type.dtype), type.shape).id;
      }
    } else if (is_variable(node) || node.op->stops_gradient) {
      replaced[node.results[0]] = node.operands[0];  // so that twins of forward nodes can merge
    } else {
      graph.nodes.push_back(node);
    }
  }
  const auto follow = [&](ValueId& id) {
    while (replaced.contains(id)) id = replaced.at(id);
  };
  for (Node& node : graph.nodes) std::ranges::for_each(node.operands, follow);
  for (Named& output : graph.outputs) follow(output.value);
  return graph;
}

Graph store_as_gradients(Graph graph, const std::vector<std::string>& names) {
  const std::set<std::string> wanted(names.begin(), names.end());
  Builder builder(graph);
  for (const Named& output : std::exchange(graph.outputs, {})) {
    if (!wanted.contains(output.name)) {
      graph.outputs.push_back(output);
      continue;
    }
    const Expr gradient = builder[output.value];
    builder.set_source(output.name);
    const Type sums{accumulator_type(gradient.dtype()), gradient.shape()};
    store(builder.leaf(Role::gradient, output.name, sums), gradient, Sink::sum);
  }
  return graph;
}

}  // namespace koila
