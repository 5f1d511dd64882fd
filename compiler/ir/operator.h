#pragma once

#include <functional>
#include <map>
#include <string>

#include "compiler/ir/signature.h"
#include "runtime/plan/pointwise.h"

namespace koila {

/// Arguments for the test that runs over the whole table. Floating operands are drawn from
/// [low, high), and integer ones from {0, 1, 2}.
struct Sample {
  std::vector<Type> operands;
  Attributes attributes;
  double low = -2;
  double high = 2;
};

inline Type f32(Shape shape) { return {DType::f32, std::move(shape)}; }
inline Type i64(Shape shape) { return {DType::i64, std::move(shape)}; }

/// One chunk's partial results, and what they merge into.
struct Merge {
  std::vector<Expr> totals;
  std::vector<Expr> parts;
  Size seen;   // how much of the factor the totals cover
  Size added;  // and how much this chunk does
};

/// A chunk along a window factor, in steps of that factor.
struct Tile {
  int dim = 0;
  Size start;
  Size length;
  std::vector<Expr> operands;
};

/// All that the compiler knows of an operator.
struct Operator {
  std::string name;
  std::function<std::vector<Type>(const Typing&)> types;
  /// Absent: it cannot be split. An attribute called "shape" becomes the chunk's result shape.
  std::function<Factors(const Signature&)> factors;
  /// What it does along a dimension that has no factor, to finish the sentence "NODE ...".
  std::string whole = "needs all of it";
  /// Absent: it cannot be trained through. See no_gradient.
  std::function<Gradients(const Backward&)> gradient;
  std::function<Size(const Signature&)> flops;

  /// How partial results merge, for a reduce factor: as koila::store does, or by a rule.
  std::optional<Sink> combiner;
  std::function<void(const Signature&, const Merge&)> merge;
  /// The rule's totals are float32 for 16-bit results, as those of a sum are.
  bool merges_wide = false;
  /// Changes the attributes for a chunk whose operands have these types.
  std::function<void(const Signature&, const std::vector<Type>&, Attributes&)> adapt;
  /// The results for a chunk along a window factor.
  std::function<std::vector<Expr>(const Signature&, const Tile&)> tile;

  // An operator has one of these forms.
  std::optional<Opcode> opcode;  // one instruction of koila::map
  /// A result as a view of the operand, or none if the operand must first be made row-major.
  std::function<std::optional<View>(const Signature&, const View&, std::size_t result)> view;
  /// Other operators, put in its place after splitting.
  std::function<Expr(const Signature&, Builder&, const std::vector<Expr>&)> decompose;
  /// It decomposes only after all planning, so that nothing is recomputed between its parts.
  bool indivisible = false;
  std::function<void(Lowering&)> lower;
  /// Its kernel makes several results at little more than the cost of one. The planner sees a node
  /// for each, and those that end up side by side are lowered as one, with their lists "of" joined.
  bool joins = false;
  /// The form that passes/lower gives to each of the operators that it is built around.
  enum class Builtin : std::uint8_t { none, full, cast, reduce, store, empty, sweep, pause };
  Builtin builtin = Builtin::none;

  /// How many leading operands it writes to. A node that writes is never dead and never repeated.
  std::size_t writes = 0;
  /// Its kernel's result may take the place of an operand with the same layout.
  bool overwrites = false;
  std::vector<Sample> samples;

  /// Views and literals cost nothing, so each reader has a copy of its own.
  [[nodiscard]] bool is_free() const { return view || builtin == Builtin::full; }
  [[nodiscard]] bool is_pointwise() const { return opcode || builtin == Builtin::cast; }
  [[nodiscard]] bool has_effect() const {
    return writes > 0 || builtin == Builtin::sweep || builtin == Builtin::pause;
  }
};

using OperatorTable = std::map<std::string, Operator, std::less<>>;

const OperatorTable& operators();
/// Throws Error if there is none.
const Operator& find_operator(std::string_view name);
/// For a family's definitions.
void define(OperatorTable& table, Operator op);

/// The rule of an operator that is flat almost everywhere, or that stops gradients on purpose.
inline Gradients no_gradient(const Backward& /*unused*/) { return {}; }

Factors factors_of(const Graph& graph, const Node& node);
/// Kernels check indices and integer divisors, even where the result is thrown away. If the operand
/// is one of those, a value that passes.
std::optional<double> safe_filler(const Node& node, std::size_t operand, DType dtype);
/// The value of an aten::full.
Scalar literal_of(const Node& full);
Shape shape_of(const std::vector<int>& numbers);
Shape shape_of(const std::vector<std::int64_t>& numbers);

}  // namespace koila
