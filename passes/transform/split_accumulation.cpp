#include "passes/transform/split_accumulation.h"

#include <algorithm>
#include <utility>

#include "compiler/ir/operator.h"
#include "compiler/ops/effects.h"
#include "compiler/ops/math.h"
#include "passes/transform/rewriter.h"

namespace koila {
namespace {

struct Contribution {
  Expr target;
  Expr value;
  bool dense = true;  // the target is row-major, so that a reshape of it is a view
};

/// The contributions that add up to this one, if its producer is linear in a way that a view
/// undoes.
std::optional<std::vector<Contribution>> parts_of(const Contribution& whole, const Node& producer,
                                                  bool views) {
  Builder& builder = *whole.target.builder;
  const Builtin op = producer.op->builtin;
  const Signature signature(builder.graph(), producer);
  std::vector<Contribution> parts;
  if (op == Builtin::full)
    return literal_of(producer) == Scalar(0.0) ? std::optional(parts) : std::nullopt;

  Size start;
  for (const ValueId id : producer.operands) {
    const Expr x = builder[id];
    if ((producer.op->opcode == Opcode::add && x.shape() == whole.value.shape()) ||
        (op == Builtin::cast && is_floating(x.dtype()) &&
         element_bytes(x.dtype()) <= element_bytes(whole.target.dtype()))) {
      parts.push_back({whole.target, x, whole.dense});
    } else if (views && op == Builtin::reshape && whole.dense) {
      parts.push_back({reshape(whole.target, x.shape()), x, true});
    } else if (views && op == Builtin::permute) {
      parts.push_back({permute(whole.target, inverse(signature.dims())), x, false});
    } else if (views && op == Builtin::cat) {
      const int dim = signature.dim();
      parts.push_back({narrow(whole.target, dim, start, x.size(dim)), x, whole.dense && dim == 0});
      start = start + x.size(dim);
    } else {
      return std::nullopt;
    }
  }
  return producer.operands.empty() ? std::nullopt : std::optional(parts);
}

}  // namespace

Graph split_accumulation(Graph graph, bool shared) {
  const auto producers = producers_of(graph);
  const auto readers = readers_of(graph);
  const std::vector<Node> nodes = std::exchange(graph.nodes, {});
  Builder builder(graph);

  // Views of accumulators come first. They read only leaves, and cost nothing.
  struct Store {
    Contribution what;
    Sink merge;
  };
  std::vector<std::vector<Store>> after(nodes.size() + 1);  // by the number of nodes before them
  for (const Node& node : nodes) {
    const auto merge = merge_of(node);
    if (!merge) continue;
    builder.set_source(node);
    const auto leaf = std::ranges::find(graph.leaves, node.operands[0], &Leaf::value);
    const bool views = !shared || leaf->role != Role::input_gradient;
    std::vector<Contribution> open{{builder[node.operands[0]], builder[node.operands[1]]}};
    while (!open.empty()) {
      const Contribution next = open.back();
      open.pop_back();
      const auto position = producers[index(next.value.id)];
      const bool opens =
          merge == Sink::sum && position &&
          (readers[index(next.value.id)].size() == 1 || nodes[*position].op->is_free());
      if (const auto parts = opens ? parts_of(next, nodes[*position], views) : std::nullopt) {
        open.insert(open.end(), parts->begin(), parts->end());
      } else {
        after[position ? *position + 1 : 0].push_back({next, *merge});
      }
    }
  }
  for (std::size_t i = 0; i <= nodes.size(); ++i) {
    builder.set_source(i > 0 ? nodes[i - 1] : Node());
    for (const Store& one : after[i]) store(one.what.target, one.what.value, one.merge);
    if (i < nodes.size() && !merge_of(nodes[i])) graph.nodes.push_back(nodes[i]);
  }
  return remove_dead(std::move(graph));
}

}  // namespace koila
