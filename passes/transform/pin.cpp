#include "passes/transform/pin.h"

#include "compiler/ir/operator.h"

namespace koila {
namespace {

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
      for (const Node* node = maker(chosen);
           source != nullptr && node != nullptr && node->op->selects;) {
        node = maker(node->operands[0]);
        if (node == source && !source->op->is_free()) source->pinned = true;
      }
    }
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
