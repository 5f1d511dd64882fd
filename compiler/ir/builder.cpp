#include "compiler/ir/builder.h"

#include <algorithm>

#include "compiler/ir/operator.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::size_t kMaxRank = 16;

std::string describe(const Graph& graph, const Node& node) {
  std::string text = node.op->name + "(";
  for (std::size_t i = 0; i < node.operands.size(); ++i) {
    text += concat(i > 0 ? ", " : "", graph.type(node.operands[i]));
  }
  return text + (node.source.empty() ? ")" : ") at " + label(node));
}

}  // namespace

Type Expr::type() const { return builder->graph().type(id); }
DType Expr::dtype() const { return builder->graph().type(id).dtype; }
Shape Expr::shape() const { return builder->graph().type(id).shape; }
int Expr::rank() const { return static_cast<int>(builder->graph().type(id).shape.size()); }
Size Expr::size(int dim) const { return builder->graph().type(id).shape[wrap_dim(dim, rank())]; }

SymbolIsFixed::SymbolIsFixed(Symbol symbol, Size value)
    : Error(concat("the size ", symbol.name(), " must equal ", value)),
      symbol(symbol),
      value(std::move(value)) {}

Expr Builder::leaf(Role role, std::string name, Type type, Blob data) {
  return leaf({{}, role, std::move(name), std::move(data)}, std::move(type));
}

Expr Builder::leaf(Leaf like, Type type) {
  like.value = graph_->add_value(std::move(type));
  return {this, graph_->leaves.emplace_back(std::move(like)).value};
}

std::vector<Expr> Builder::exprs(const std::vector<ValueId>& ids) {
  std::vector<Expr> values;
  values.reserve(ids.size());
  for (const ValueId id : ids) values.push_back({this, id});
  return values;
}

std::vector<Expr> Builder::nodes(std::string_view op, const std::vector<Expr>& operands,
                                 Attributes attributes) {
  Node node{&find_operator(op), {}, {}, std::move(attributes), source_, {}, phase_};
  for (const Expr& operand : operands) node.operands.push_back(operand.id);
  return exprs(append(std::move(node)));
}

Expr Builder::node(std::string_view op, const std::vector<Expr>& operands, Attributes attributes) {
  return nodes(op, operands, std::move(attributes)).at(0);
}

std::vector<ValueId> Builder::clone(const Node& node, std::vector<ValueId> operands) {
  return append({node.op,
                 std::move(operands),
                 {},
                 node.attributes,
                 node.source,
                 node.body,
                 node.phase,
                 node.pinned});
}

std::vector<Expr> Builder::clone_with(const Node& node,
                                      const std::function<Expr(ValueId)>& operand) {
  std::vector<ValueId> operands = node.operands;
  for (ValueId& id : operands) id = operand(id).id;
  return exprs(clone(node, std::move(operands)));
}

std::vector<ValueId> Builder::append(Node node) {
  try {
    for (Type& type : node.op->types(Typing(*this, node))) {
      if (type.shape.size() > kMaxRank) fail("the result has more than ", kMaxRank, " dimensions");
      for (const Size& size : type.shape) {
        if (size.constant().value_or(0) < 0) fail("the result would be ", type);
      }
      node.results.push_back(graph_->add_value(std::move(type)));
    }
  } catch (const SymbolIsFixed&) {
    throw;
  } catch (const Error& error) {
    fail(describe(*graph_, node), ": ", error.what());
  }
  graph_->nodes.push_back(std::move(node));
  return graph_->nodes.back().results;
}

std::optional<std::size_t> Builder::position_of(ValueId id) {
  positions_.resize(graph_->types.size());
  for (; indexed_ < graph_->nodes.size(); ++indexed_) {
    for (const ValueId result : graph_->nodes[indexed_].results)
      positions_[index(result)] = indexed_;
  }
  return positions_[index(id)];
}

const Node* Builder::producer(ValueId id) {
  const auto position = position_of(id);
  return position ? &graph_->nodes[*position] : nullptr;
}

std::int64_t Builder::hint(const Size& size) const {
  return size.constant() ? *size.constant() : size.evaluate(hints_of(*graph_));
}

void Builder::guard(const Size& left, const Size& right, bool equal) {
  const auto same = [&](const Guard& guard) {
    return guard.equal == equal && guard.left - guard.right == left - right;
  };
  if (std::ranges::none_of(graph_->guards, same)) {
    graph_->guards.push_back({left, right, equal, label(source_, phase_)});
  }
}

void Builder::require_equal(const Size& a, const Size& b) {
  if (a == b) return;
  // Common factors go first, so that batch*12 == rows*12 gives batch == rows.
  const Size common = a == 0 || b == 0 ? Size(1) : gcd(a, b);
  const Size left = divide_exactly(a, common).value_or(a);
  const Size right = divide_exactly(b, common).value_or(b);
  for (const auto& [one, other] : {std::pair(right, left), std::pair(left, right)}) {
    const auto symbol = one.symbol();
    if (symbol && !other.symbols().contains(*symbol)) throw SymbolIsFixed(*symbol, other);
  }
  if (hint(a) != hint(b)) fail("the sizes ", a, " and ", b, " differ");
  guard(a, b, true);
}

bool Builder::assume_equal(const Size& a, const Size& b) {
  if (a == b) return true;
  if (hint(a) == hint(b)) {
    guard(a, b, true);
    return true;
  }
  if (hint(a) < hint(b)) return !assume_at_most(a + 1, b);
  return !assume_at_most(b + 1, a);
}

bool Builder::assume_at_most(const Size& a, const Size& b) {
  if (provably_at_most(a, b)) return true;
  if (provably_at_most(b + 1, a)) return false;
  const bool holds = hint(a) <= hint(b);
  guard(holds ? a : b + 1, holds ? b : a, false);
  return holds;
}

void Builder::note(const std::string& text) {
  if (std::ranges::find(graph_->notes, text) == graph_->notes.end()) graph_->notes.push_back(text);
}

int wrap_dim(std::int64_t dim, int rank) {
  if (dim < -rank || dim >= rank)
    fail("there is no dimension ", dim, " in a tensor of rank ", rank);
  return static_cast<int>(dim < 0 ? dim + rank : dim);
}

}  // namespace koila
