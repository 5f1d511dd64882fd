#pragma once

// What an operator's rules see of a node.

#include <optional>
#include <string_view>
#include <vector>

#include "compiler/ir/builder.h"
#include "compiler/ir/factors.h"
#include "compiler/ir/layout.h"
#include "runtime/support/fail.h"

namespace koila {

class Signature {
 public:
  Signature(const Graph& graph, const Node& node) : graph_(&graph), node_(&node) {}

  [[nodiscard]] const Node& node() const { return *node_; }
  [[nodiscard]] std::size_t arity() const { return node_->operands.size(); }
  [[nodiscard]] const Type& in(std::size_t i) const;
  [[nodiscard]] const Type& out(std::size_t i = 0) const { return graph_->type(node_->results[i]); }
  [[nodiscard]] int rank(std::size_t i = 0) const { return static_cast<int>(in(i).shape.size()); }

  template <class T>
  [[nodiscard]] const T& get(std::string_view name) const {
    const auto found = node_->attributes.find(name);
    const T* value = found == node_->attributes.end() ? nullptr : std::get_if<T>(&found->second);
    if (value == nullptr) fail("the attribute '", name, "' is missing or of the wrong kind");
    return *value;
  }
  template <class T>
  [[nodiscard]] std::vector<T> list(std::string_view name) const {
    std::vector<T> values;
    for (const Attribute& item : get<AttributeList>(name).items) {
      if (!std::holds_alternative<T>(item)) fail("the list '", name, "' is of the wrong kind");
      values.push_back(std::get<T>(item));
    }
    return values;
  }
  /// A bool that is false if it is left out.
  [[nodiscard]] bool flag(std::string_view name) const {
    return node_->attributes.contains(name) && get<bool>(name);
  }
  [[nodiscard]] std::int64_t integer(std::string_view name) const;
  [[nodiscard]] std::vector<std::int64_t> integers(std::string_view name) const;
  /// Dimensions of the first operand.
  [[nodiscard]] int dim() const { return wrap_dim(integer("dim"), rank()); }
  [[nodiscard]] std::vector<int> dims() const;

  /// No factor yet in any dimension.
  [[nodiscard]] Factors no_factors() const;
  /// One parallel factor for each dimension of `shape`, in every tensor that has that size there,
  /// counting dimensions from the end. Those in `except` get none.
  [[nodiscard]] Factors parallel(const Shape& shape, const std::vector<int>& except = {}) const;

 private:
  const Graph* graph_;
  const Node* node_;
};

/// For the rule that gives result types. The node has no results yet.
class Typing : public Signature {
 public:
  Typing(Builder& builder, const Node& node)
      : Signature(builder.graph(), node), builder_(&builder) {}

  [[nodiscard]] Builder& builder() const { return *builder_; }
  void operands(std::size_t least, std::size_t most) const;
  void same(const Size& a, const Size& b) const { builder_->require_equal(a, b); }
  /// Equal ranks, and equal sizes in every dimension but `except`.
  void same(const Shape& a, const Shape& b, int except = -1) const;
  /// The one element type of these operands, if they are present.
  [[nodiscard]] DType same_dtype(std::initializer_list<std::size_t> operands) const;
  [[nodiscard]] DType floating(std::initializer_list<std::size_t> operands) const;
  [[nodiscard]] Shape broadcast(const Shape& a, const Shape& b) const;

 private:
  Builder* builder_;
};

/// A gradient for each operand, or none. One of a broadcast operand is summed by the caller.
using Gradients = std::vector<std::optional<Expr>>;

class Backward : public Signature {
 public:
  Backward(Builder& builder, const Node& node, Gradients gradients)
      : Signature(builder.graph(), node), builder_(&builder), gradients_(std::move(gradients)) {}

  [[nodiscard]] Expr x(std::size_t i = 0) const { return (*builder_)[node().operands[i]]; }
  [[nodiscard]] Expr y(std::size_t i = 0) const { return (*builder_)[node().results[i]]; }
  /// The gradient of a result: zeros, if the loss does not depend on it.
  [[nodiscard]] Expr grad(std::size_t i = 0) const;
  [[nodiscard]] bool has_grad(std::size_t i) const { return gradients_[i].has_value(); }

 private:
  Builder* builder_;
  Gradients gradients_;
};

/// Where a kernel writes a result.
struct Destination {
  View view;
  bool add = false;  // it is an accumulator
};

/// What a kernel can write to, besides a dense tensor in the order that it asks for.
struct Accepts {
  bool (*strides)(const View&) = nullptr;
  bool adding = false;
};

constexpr bool any_strides(const View& /*view*/) { return true; }

/// For the rule that turns a node into calls.
class Lowering : public Signature {
 public:
  using Signature::Signature;
  Lowering(const Lowering&) = delete;
  Lowering& operator=(const Lowering&) = delete;
  virtual ~Lowering() = default;

  /// An operand, with whatever strides it has.
  virtual View operand(std::size_t i) = 0;
  /// An operand that is dense in this order, which may take a copy.
  virtual View operand(std::size_t i, const Order& order) = 0;
  /// True if the last node of this operator had the same operand, and no sweep or pause lies
  /// between the two. A kernel that reads it on the host then need not wait for it again.
  [[nodiscard]] virtual bool repeats(std::size_t i) const = 0;
  /// The order that a result's readers would like, if they care.
  virtual std::optional<Order> preferred(std::size_t i) = 0;
  virtual Destination result(std::size_t i, const Order& order, Accepts accepts) = 0;
  View result(std::size_t i, const Order& order) { return result(i, order, {}).view; }

  virtual void copy(const View& to, const View& from) = 0;
  /// Calls a koila:: kernel.
  virtual void call(std::string op, std::vector<Argument> arguments, const Size& scratch) = 0;
  void call(std::string op, std::vector<Argument> arguments) {
    call(std::move(op), std::move(arguments), 0);
  }
  /// Calls an ATen function that returns the node's results, in row-major order.
  virtual void call_returning(std::string op, std::vector<Argument> arguments,
                              const Size& scratch) = 0;
};

}  // namespace koila
