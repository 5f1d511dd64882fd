#include "passes/transform/squares.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "compiler/ir/operator.h"
#include "compiler/ops/math.h"
#include "passes/transform/rewriter.h"

namespace koila {
namespace {

/// The most nodes that are copied for one reader.
constexpr int kLongestCopy = 16;

/// The sides of the squares that the graph transposes.
Shape transposed_sides(const Graph& graph) {
  Shape sides;
  for (const Node& node : graph.nodes) {
    if (!node.op->is(Builtin::permute)) continue;
    const Shape& shape = graph.type(node.operands[0]).shape;
    if (shape != graph.type(node.results[0]).shape) continue;
    const Dims dims = Signature(graph, node).dims();
    for (int dim = 0; dim < std::ssize(dims); ++dim) {
      if (dims[dim] != dim && shape[dim] != 1 && std::ranges::count(sides, shape[dim]) == 0)
        sides.push_back(shape[dim]);
    }
  }
  return sides;
}

/// One pick from each row as a sum, which can be split along the row too. Gathering from zeros
/// still checks the positions.
Expr picked_by_sum(Expr x, int dim, Expr chosen) {
  Shape column(x.rank() - dim, 1);
  column[0] = x.size(dim);
  const Expr is_chosen = eq(reshape(arange(*x.builder, x.size(dim)), column), chosen);
  const Expr picked = sum(widened(where(is_chosen, x, scalar_like(x, 0.0))), {dim});
  const Expr zeros = full(*x.builder, {x.size(dim)}, picked.dtype(), 0.0);
  const Expr checked = gather(zeros, 0, reshape(chosen, {product(chosen.shape())}));
  return cast(picked + reshape(checked, chosen.shape()), x.dtype());
}

}  // namespace

Graph untangle_squares(Graph graph) {
  const Shape sides = transposed_sides(graph);
  if (sides.empty()) return graph;
  const auto is_square = [&](ValueId id) {
    return std::ranges::any_of(sides, [&](const Size& side) {
      return std::ranges::count(graph.type(id).shape, side) > 1;
    });
  };
  const auto producers = producers_of(graph);
  std::vector<Node> nodes = std::exchange(graph.nodes, {});
  std::unordered_map<ValueId, int> lengths;  // of the copies of the values that are copied
  Builder builder(graph);
  const std::function<Expr(ValueId)> copy_of = [&](ValueId id) {
    if (!lengths.contains(id)) return builder[id];
    return builder.clone_with(nodes[producers[index(id)].value()], copy_of).at(0);
  };

  std::unordered_map<ValueId, ValueId> sums;
  const auto follow = [&](ValueId& id) { id = sums.contains(id) ? sums.at(id) : id; };
  for (Node& node : nodes) {
    std::ranges::for_each(node.operands, follow);
    int length = 1;
    for (const ValueId id : node.operands) {
      // A copy must start from vectors, or it would keep a whole square for longer.
      const bool is_large = is_square(id) || (!node.results.empty() &&
                                              product(graph.type(id).shape) ==
                                                  product(graph.type(node.results[0]).shape));
      if (is_large) length += lengths.contains(id) ? lengths.at(id) : kLongestCopy;
    }
    const bool is_cheap = (node.op->is_pointwise() || node.op->view) && !node.pinned;
    if (is_cheap && length <= kLongestCopy && is_square(node.results.at(0))) {
      lengths[node.results[0]] = length;
    } else {
      for (ValueId& id : node.operands) id = copy_of(id).id;
    }
    graph.nodes.push_back(node);
    if (!node.op->is(Builtin::gather) || !is_square(node.operands[0])) continue;
    const Expr x = builder[node.operands[0]];
    const Expr chosen = builder[node.operands[1]];
    const int dim = Signature(graph, node).dim();
    if (is_floating(x.dtype()) && chosen.size(dim) == 1 && !node.pinned) {
      builder.set_source(node);
      sums[node.results[0]] = picked_by_sum(x, dim, chosen).id;
    }
  }
  for (Named& output : graph.outputs) follow(output.value);
  return remove_dead(std::move(graph));
}

}  // namespace koila
