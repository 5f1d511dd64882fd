#pragma once

// What the importer of an ONNX operator sees of a node.

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "compiler/import/onnx/model.h"
#include "runtime/support/fail.h"

namespace koila {

using Sequence = std::vector<Expr>;
/// std::monostate is an absent input.
using OnnxValue = std::variant<std::monostate, Expr, Sequence, Emulated>;

struct Results {
  Results(Expr x) : values{x} {}
  Results(Emulated x) : values{std::move(x)} {}
  Results(const std::vector<Expr>& each) : values(each.begin(), each.end()) {}
  explicit Results(std::vector<OnnxValue> each) : values(std::move(each)) {}

  std::vector<OnnxValue> values;
};

/// Throws Error for anything but a tensor.
Expr tensor_in(const OnnxValue& value);

class OnnxCall {
 public:
  /// Runs a graph that an attribute holds, on these inputs.
  using Run = std::function<std::vector<OnnxValue>(const OnnxGraph&, std::vector<OnnxValue>)>;

  ImportContext& context;
  const OnnxNode& node;
  std::vector<OnnxValue> values;
  std::int64_t opset;
  bool from_pytorch;
  Run run;
  std::vector<std::string> read;  // one that no importer reads would be misread, so it is refused

  [[nodiscard]] bool has(std::size_t i) const {
    return i < values.size() && values[i].index() != 0;
  }
  [[nodiscard]] Expr input(std::size_t i = 0) const;
  [[nodiscard]] std::optional<Expr> optional(std::size_t i) const;
  [[nodiscard]] std::vector<Expr> inputs() const;
  /// Null unless the input has such a type.
  [[nodiscard]] const EmulatedType* emulated(std::size_t i) const;
  /// ONNX's number for an input's element type.
  [[nodiscard]] std::int64_t code(std::size_t i) const;
  /// An input whose type may be emulated: in its carrier, or cast to `dtype`.
  [[nodiscard]] Expr numbers(std::size_t i, std::optional<DType> dtype = {}) const;
  [[nodiscard]] Sequence sequence(std::size_t i = 0) const;
  [[nodiscard]] bool wants(std::size_t output) const {
    return output < node.outputs.size() && !node.outputs[output].empty();
  }

  /// Null if the node has no such attribute.
  template <class T>
  const T* find(std::string_view name) {
    const OnnxAttribute* found = attribute(name);
    if (found == nullptr) return nullptr;
    if (!std::holds_alternative<T>(found->value)) fail("its '", name, "' is of the wrong kind");
    return &std::get<T>(found->value);
  }
  template <class T>
  const T& get(std::string_view name) {
    const T* found = find<T>(name);
    if (found == nullptr) fail("it lacks the attribute '", name, "'");
    return *found;
  }
  const OnnxAttribute* attribute(std::string_view name);
  void ignore(std::string_view name) { attribute(name); }
  std::int64_t integer(std::string_view name, std::int64_t absent);
  bool flag(std::string_view name, bool absent = false) {
    return integer(name, absent ? 1 : 0) != 0;
  }
  double number(std::string_view name, double absent);
  std::string text(std::string_view name, const std::string& absent);
  Ints integers(std::string_view name, const Ints& absent);
  /// The position of a text attribute among `choices`. Absent, it is the first.
  std::size_t choice(std::string_view name, const std::vector<std::string_view>& choices);
  /// The attribute "axis", for a tensor of this rank.
  int axis(std::int64_t absent, int rank) { return wrap_dim(integer("axis", absent), rank); }
  /// A list that older opsets give as an attribute, and newer ones as input `i`.
  std::optional<Shape> list(std::string_view name, std::size_t i);
  std::optional<Ints> fixed_list(std::string_view name, std::size_t i);

  /// Numbers that an attribute holds, as a vector that is named after the node.
  Expr constant(std::string_view name, const Ints& integers);
  /// `dtype` is f32 or f64.
  Expr constant(std::string_view name, const std::vector<double>& reals, DType dtype);

  /// Imports this node with other inputs.
  Results apply(Results (*importer)(OnnxCall&), std::vector<OnnxValue> others);
  /// The first result of another operator with this node's attributes.
  Expr apply(const std::string& op, std::vector<OnnxValue> others);
};

using OnnxTable = std::map<std::string, Results (*)(OnnxCall&), std::less<>>;

/// By full_name.
const OnnxTable& onnx_table();

void add_onnx_attention(OnnxTable& table);
void add_onnx_control(OnnxTable& table);
void add_onnx_fused_attention(OnnxTable& table);
void add_onnx_fused_layers(OnnxTable& table);
void add_onnx_indexing(OnnxTable& table);
void add_onnx_layers(OnnxTable& table);
void add_onnx_ml(OnnxTable& table);
void add_onnx_packed_weights(OnnxTable& table);
void add_onnx_pointwise(OnnxTable& table);
void add_onnx_quantization(OnnxTable& table);
void add_onnx_reductions(OnnxTable& table);
void add_onnx_sampling(OnnxTable& table);
void add_onnx_shapes(OnnxTable& table);
void add_onnx_signals(OnnxTable& table);
void add_onnx_trees(OnnxTable& table);
void add_onnx_windows(OnnxTable& table);

}  // namespace koila
