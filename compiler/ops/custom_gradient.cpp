#include "compiler/ops/custom_gradient.h"

#include <unordered_map>
#include <utility>

#include "compiler/ir/operator.h"

namespace koila {

Expr with_slopes(Expr value, const std::vector<Slope>& slopes) {
  if (!is_floating(value.dtype())) return value;
  std::vector<Expr> operands{value};
  for (const auto& [by, slope] : slopes) operands.insert(operands.end(), {by, slope});
  return value.builder->node("koila::custom_gradient", operands);
}

Expr with_gradient_of(Expr value, Expr surrogate) {
  return with_slopes(value, {{surrogate, scalar_like(value, 1.0)}});
}

Expr with_zero_gradients(Expr value, const std::vector<Expr>& ignored) {
  const Expr one = scalar_like(value, 1.0);
  std::vector<Slope> slopes{{value, one}};
  for (const Expr x : ignored)
    slopes.push_back({pointwise("floor", {cast(x, value.dtype())}), one});
  return with_slopes(value, slopes);
}

Graph drop_custom_gradients(Graph graph) {
  std::unordered_map<ValueId, ValueId> values;
  for (Node& node : std::exchange(graph.nodes, {})) {
    for (ValueId& operand : node.operands) {
      if (const auto found = values.find(operand); found != values.end()) operand = found->second;
    }
    if (node.op->is(Builtin::custom_gradient)) {
      values[node.results[0]] = node.operands[0];
    } else {
      graph.nodes.push_back(std::move(node));
    }
  }
  return graph;
}

}  // namespace koila
