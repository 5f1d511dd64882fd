#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "compiler/ir/graph.h"
#include "koila/error.h"

namespace koila {

class Builder;

/// A value with the builder that it belongs to, so that code reads like its mathematics.
struct Expr {
  Builder* builder = nullptr;
  ValueId id{};

  [[nodiscard]] Type type() const;
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] int rank() const;
  /// A negative dimension counts from the end, here and in every function on Expr.
  [[nodiscard]] Size size(int dim) const;
};

/// Thrown when operators force a symbol to equal another size. An importer catches it, puts that
/// size in the symbol's place in the model's inputs, and starts again.
class SymbolIsFixed : public Error {
 public:
  SymbolIsFixed(Symbol symbol, Size value);
  Symbol symbol;
  Size value;
};

/// Appends checked nodes to a graph. A node that its operator rejects throws Error, with the
/// operator, the source and the types.
class Builder {
 public:
  explicit Builder(Graph& graph) : graph_(&graph) {}

  [[nodiscard]] Graph& graph() const { return *graph_; }
  Expr operator[](ValueId id) { return {this, id}; }

  /// The source and the phase of later nodes.
  void set_source(std::string source, Phase phase = Phase::forward) {
    source_ = std::move(source);
    phase_ = phase;
  }
  void set_source(const Node& like) { set_source(like.source, like.phase); }
  [[nodiscard]] const std::string& source() const { return source_; }

  Expr leaf(Role role, std::string name, Type type, Blob data = {});
  /// A copy of another graph's leaf.
  Expr leaf(Leaf like, Type type);
  std::vector<Expr> nodes(std::string_view op, const std::vector<Expr>& operands,
                          Attributes attributes = {});
  /// The first result of `nodes`.
  Expr node(std::string_view op, const std::vector<Expr>& operands, Attributes attributes = {});
  /// A copy of `node` that reads other operands.
  std::vector<ValueId> clone(const Node& node, std::vector<ValueId> operands);
  /// The same, where `operand` gives what to read in the place of each.
  std::vector<Expr> clone_with(const Node& node, const std::function<Expr(ValueId)>& operand);

  /// The position of the node that makes a value; none for a leaf. The graph's nodes must only have
  /// been appended to since the first call.
  std::optional<std::size_t> position_of(ValueId id);
  /// That node, or null. Appending a node may move it.
  const Node* producer(ValueId id);

  [[nodiscard]] std::int64_t hint(const Size& size) const;
  /// Two sizes that must be equal. Throws SymbolIsFixed if one is a symbol that the other lacks,
  /// adds a guard if they are equal at the hints, and throws Error if they are not.
  void require_equal(const Size& a, const Size& b);
  /// These decide at the hints where there is no proof, and add a guard for the answer.
  bool assume_equal(const Size& a, const Size& b);
  bool assume_at_most(const Size& a, const Size& b);

  /// Adds a line for the user, once.
  void note(const std::string& text);

 private:
  std::vector<ValueId> append(Node node);
  std::vector<Expr> exprs(const std::vector<ValueId>& ids);
  void guard(const Size& left, const Size& right, bool equal);

  Graph* graph_;
  std::string source_;
  Phase phase_ = Phase::forward;
  std::vector<std::optional<std::size_t>> positions_;  // by value
  std::size_t indexed_ = 0;                            // how many nodes that covers
};

/// `dim` in [0, rank), or an Error.
int wrap_dim(std::int64_t dim, int rank);

}  // namespace koila
