#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "compiler/ir/operator.h"

namespace koila {

/// What a rule sees while a graph is rebuilt: the nodes that are already in the new one.
class Rewriter {
 public:
  /// Gives a value to use in place of the node's one result, or none to keep the node.
  using Rule = std::function<std::optional<Expr>(Rewriter&, const Node&)>;

  /// Applies the rule to each node in turn, merges equal nodes and drops dead ones, until nothing
  /// changes.
  static Graph run(Graph graph, const Rule& rule);

  Builder& builder() { return builder_; }
  Expr operand(const Node& node, std::size_t i) { return builder_[node.operands[i]]; }
  Expr result(const Node& node) { return builder_[node.results[0]]; }
  [[nodiscard]] Signature signature(const Node& node) const { return {graph_, node}; }

  /// A copy of the node that makes x; none for a leaf.
  std::optional<Node> producer(Expr x);
  /// The same, if it is this operator.
  std::optional<Node> made_by(Expr x, Builtin op);
  std::optional<Node> made_by(Expr x, Opcode op);
  /// The number in every element of x, if it is known.
  std::optional<double> number(Expr x);
  /// True if one node reads x, and it is not an output.
  [[nodiscard]] bool has_one_reader(Expr x) const;

 private:
  explicit Rewriter(Graph& graph) : graph_(graph), builder_(graph) {}
  bool pass(const Rule& rule);

  Graph& graph_;
  Builder builder_;
  std::vector<int> readers_;
};

/// Drops the nodes that nothing needs, and the constants that nothing reads.
Graph remove_dead(Graph graph);

}  // namespace koila
