#pragma once

// The IR: single assignment, in an order that can run. Only koila::store writes to an operand.

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include <functional>
#include "runtime/plan/plan.h"

namespace koila {

struct Operator;
struct Graph;
struct ControlFlow;

struct Type {
  DType dtype = DType::f32;
  Shape shape;
  bool operator==(const Type&) const = default;
};

Size bytes_of(const Type& type);
/// Prints "f32[batch, 3]".
std::ostream& operator<<(std::ostream& out, const Type& type);

enum class ValueId : std::uint32_t {};
constexpr std::size_t index(ValueId id) { return static_cast<std::size_t>(id); }

/// Among the arguments of a call, the place of the node's next operand.
struct NextOperand {
  bool operator==(const NextOperand&) const = default;
};

struct AttributeList;
/// std::monostate is None.
using Attribute = std::variant<bool, Size, double, std::string, DType, Shape, Type, std::monostate,
                               NextOperand, AttributeList>;
using Attributes = std::map<std::string, Attribute, std::less<>>;

struct AttributeList {
  std::vector<Attribute> items;
  bool operator==(const AttributeList& other) const;
};

void for_each_size(Attributes& attributes, const std::function<void(Size&)>& visit);

/// A backward node is part of the gradient of its source. Only the choice of pipeline stages
/// depends on that.
enum class Phase : std::uint8_t { forward, backward };

struct Node {
  const Operator* op = nullptr;
  std::vector<ValueId> operands;
  std::vector<ValueId> results;
  Attributes attributes;
  std::string source;  // the model's name for it, with its module path
  /// Of a koila::sweep. Its leaves stand for this node's operands, in order.
  std::shared_ptr<const Graph> body;
  Phase phase = Phase::forward;
  bool pinned = false;  // it is never recomputed
};

/// What messages and plans call a node: "/fc", or "/fc (gradient)".
std::string label(const std::string& source, Phase phase);
inline std::string label(const Node& node) { return label(node.source, node.phase); }

/// A weight's elements, row-major and little-endian. `owner` keeps them alive.
struct Blob {
  std::span<const std::byte> bytes;
  std::shared_ptr<const void> owner;
};

Blob make_blob(std::vector<std::byte> bytes);

/// A value that no node makes.
struct Leaf {
  ValueId value{};
  Role role = Role::input;
  std::string name;
  Blob data;                            // of a weight
  std::vector<std::string> aliases;     // a tied weight's other names
  std::optional<int> batch_axis;        // of an input
  bool frozen = false;                  // a parameter that trains only if the user names it
  std::vector<std::string> reached_by;  // of a gradient: see Buffer
};

struct Named {
  std::string name;
  ValueId value{};
};

struct Graph {
  std::vector<Type> types;  // by ValueId
  std::vector<Leaf> leaves;
  std::vector<Node> nodes;
  std::vector<Named> outputs;
  std::vector<Named> updates;                 // the next value of the state of that name
  std::map<std::string, std::int64_t> hints;  // one for every symbol
  std::vector<Guard> guards;
  std::vector<std::string> notes;  // repairs and warnings, for the user
  /// Null unless sizes or branches depend on the data. See control_flow.h.
  std::shared_ptr<const ControlFlow> control;

  [[nodiscard]] const Type& type(ValueId id) const { return types[index(id)]; }
  ValueId add_value(Type type);
};

Bindings hints_of(const Graph& graph);

/// For each value, the position of the node that makes it; none for a leaf.
std::vector<std::optional<std::size_t>> producers_of(const Graph& graph);

/// For each value, the positions of the nodes that read it, once for each use.
std::vector<std::vector<std::size_t>> readers_of(const Graph& graph);

}  // namespace koila
