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

class Collectives;

/// One rank's partial results, for a reduce factor that the ranks share.
struct RankMerge {
  Collectives* collectives = nullptr;
  std::vector<Expr> parts;
  Size first;  // the element of the factor at which this rank's share starts
  Size share;  // it has so many of
  Size whole;  // so many equal parts of the factor
};

/// A chunk along a window factor, in steps of that factor.
struct Tile {
  int dim = 0;
  Size start;
  Size length;
  std::vector<Expr> operands;
};

/// The operators that a pass is written for, or looks for in a pattern. Any other is known to the
/// passes only by its rules and its traits.
enum class Builtin : std::uint8_t {
  none,
  // Lowering has a form of its own for each of these.
  full,
  cast,
  reduce,
  store,
  empty,
  sweep,
  pause,
  // Patterns are made of these, and of opcodes.
  arange,
  attention,
  attention_grad,
  cat,
  custom_gradient,
  expand,
  gather,
  matmul,
  narrow,
  opaque,
  permute,
  put,
  reshape,
  scatter_add,
  softmax,
  split,
  take,
  topk,
  // These are gone once the graph is differentiated.
  pullback,
  variable,
};

/// All that the compiler knows of an operator.
struct Operator {
  std::string name;
  std::function<std::vector<Type>(const Typing&)> types;
  /// Absent: it cannot be split. An attribute called "shape" becomes the chunk's result shape.
  std::function<Factors(const Signature&)> factors;
  /// What it does along a dimension that has no factor, to finish the sentence "NODE ...".
  std::string whole = "needs all of it";
  /// Absent: it cannot be trained through.
  std::function<Gradients(const Backward&)> gradient;
  std::function<Size(const Signature&)> flops;

  /// How partial results merge, for a reduce factor: as koila::store does, or by a rule.
  std::optional<Sink> combiner;
  std::function<void(const Signature&, const Merge&)> merge;
  /// The same across data-parallel ranks. Absent, with no combiner: each rank runs all of it.
  std::function<std::vector<Expr>(const Signature&, const RankMerge&)> merge_ranks;
  /// The totals of `merge` are float32 for 16-bit results, as those of a sum are.
  bool merges_wide = false;
  /// Changes the attributes for a chunk, which has its operands and no results yet.
  std::function<void(const Signature& whole, const Signature& chunk, Attributes&)> adapt;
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

  // Traits.
  Builtin builtin = Builtin::none;

  /// How many leading operands it writes to. A node that writes is never dead and never repeated.
  std::size_t writes = 0;
  /// Its kernel's result may take the place of an operand with the same layout.
  bool overwrites = false;
  /// It runs after all the nodes before it that write.
  bool after_writes = false;
  /// Its first result holds elements of its first operand, which it chooses by their values.
  bool selects = false;
  /// Along "dim", each element of a result depends only on the elements up to its own place.
  bool scans = false;
  /// It draws random numbers, from the stream that its attribute "stream" numbers.
  bool random = false;
  /// Its result depends on which samples share a chunk.
  bool per_chunk = false;
  /// No gradient flows through it, on purpose.
  bool stops_gradient = false;
  std::vector<Sample> samples;

  /// Views and literals cost nothing, so each reader has a copy of its own.
  [[nodiscard]] bool is_free() const { return view || builtin == Builtin::full; }
  [[nodiscard]] bool is(Builtin which) const { return builtin == which; }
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

Factors factors_of(const Graph& graph, const Node& node);
/// The node as it runs on chunks, which are the values `operands` of the graph `body`. `result` is
/// the shape of its first result's chunk.
Node for_chunk(const Signature& whole, const Graph& body, std::vector<ValueId> operands,
               const Shape& result);
/// Kernels check indices and integer divisors, even where the result is thrown away. If the operand
/// is one of those, a value that passes.
std::optional<double> safe_filler(const Node& node, std::size_t operand, DType dtype);
/// The value of an aten::full.
Scalar literal_of(const Node& full);
/// 0.0 and -0.0 compare equal, and are not the same literal.
bool same_literal(const Scalar& a, const Scalar& b);
Shape shape_of(const std::vector<int>& numbers);
Shape shape_of(const std::vector<std::int64_t>& numbers);

}  // namespace koila
