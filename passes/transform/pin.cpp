#include "passes/transform/pin.h"

#include <algorithm>

#include "compiler/ir/operator.h"

namespace koila {
namespace {

/// The most nodes between a value and the elements of it that it is compared with.
constexpr int kLongestChoice = 8;

/// The operands whose elements the node's result holds.
std::vector<ValueId> chosen_from(const Node& node, bool floating) {
  const Operator& op = *node.op;
  if (op.selects) return node.operands;
  if (floating && op.is(Builtin::gather)) return {node.operands[0]};
  if (floating && op.opcode == Opcode::where) return {node.operands[1], node.operands[2]};
  return {};
}

class Pinner {
 public:
  explicit Pinner(Graph& graph) : graph_(graph), producers_(producers_of(graph)) {}

  void run() {
    for (const Node& node : graph_.nodes) {
      if (node.op->opcode < Opcode::eq || node.op->opcode > Opcode::le) continue;
      check(node.operands[0], node.operands[1]);
      for (const ValueId operand : node.operands) {  // x - max(x) == 0
        const Node* difference = maker(operand);
        if (difference != nullptr && difference->op->opcode == Opcode::sub) {
          check(difference->operands[0], difference->operands[1]);
        }
      }
    }
  }

 private:
  /// The node whose elements a value holds, through views and casts. Null for a leaf.
  Node* maker(ValueId id) {
    for (auto position = producers_[index(id)]; position;) {
      Node& node = graph_.nodes[*position];
      if (!node.op->view && !node.op->is(Builtin::cast)) return &node;
      position = producers_[index(node.operands[0])];
    }
    return nullptr;
  }

  void check(ValueId a, ValueId b) {
    for (const auto& [value, chosen] : {std::pair(a, b), std::pair(b, a)}) {
      Node* source = maker(value);
      if (source != nullptr && !source->op->is_free() && holds(chosen, source, kLongestChoice))
        source->pinned = true;
    }
  }

  /// True if `chosen` is a choice among elements, of which some are made by `source`.
  bool holds(ValueId chosen, const Node* source, int depth) {
    const Node* node = maker(chosen);
    if (node == nullptr || depth == 0) return false;
    return std::ranges::any_of(
        chosen_from(*node, is_floating(graph_.type(chosen).dtype)),
        [&](ValueId id) { return maker(id) == source || holds(id, source, depth - 1); });
  }

  Graph& graph_;
  std::vector<std::optional<std::size_t>> producers_;
};

}  // namespace

Graph pin(Graph graph) {
  Pinner(graph).run();
  return graph;
}

}  // namespace koila
