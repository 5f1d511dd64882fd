#include "passes/transform/simplify.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "compiler/ir/operator.h"
#include "compiler/ops/math.h"
#include "passes/transform/rewriter.h"
#include "runtime/kernels/arithmetic.h"
#include "runtime/plan/parts.h"

namespace koila {
namespace {

using Better = std::optional<Expr>;

Better simplify_view(Rewriter& r, const Node& node) {
  const Expr x = r.operand(node, 0);
  const Shape shape = r.result(node).shape();
  const Builtin op = node.op->builtin;
  if (const auto literal = r.made_by(x, Builtin::full)) {
    return full(r.builder(), shape, x.dtype(), literal_of(*literal));
  }
  if (op == Builtin::reshape || op == Builtin::expand) {
    if (x.shape() == shape) return x;
    if (const auto inner = r.made_by(x, op)) {
      return op == Builtin::reshape ? reshape(r.operand(*inner, 0), shape)
                                    : expand(r.operand(*inner, 0), shape);
    }
  }
  if (const auto inner = op == Builtin::permute ? r.made_by(x, op) : std::nullopt) {
    const Dims first = r.signature(*inner).dims();
    Dims both = r.signature(node).dims();
    for (int& dim : both) dim = first[dim];
    return permute(r.operand(*inner, 0), both);
  }
  return std::nullopt;
}

/// op(expand(a), b) is expand(op(a, b)).
Better work_before_expanding(Rewriter& r, const Node& node) {
  std::vector<ValueId> operands = node.operands;
  for (ValueId& id : operands) {
    const Expr x = r.builder()[id];
    if (const auto expanded = r.made_by(x, Builtin::expand)) id = expanded->operands[0];
    if (const auto literal = x.rank() > 0 ? r.made_by(x, Builtin::full) : std::nullopt) {
      id = scalar_like(x, literal_of(*literal)).id;
    }
  }
  if (operands == node.operands) return std::nullopt;
  return expand(r.builder()[r.builder().clone(node, operands)[0]], r.result(node).shape());
}

Better fold_constants(Rewriter& r, const Node& node) {
  std::array<double, 3> x{};
  for (std::size_t i = 0; i < node.operands.size(); ++i) {
    const auto number = r.number(r.operand(node, i));
    if (!number) return std::nullopt;
    x.at(i) = *number;
  }
  // Narrow types round or wrap, which the kernel does and a literal does not.
  const Type type = r.result(node).type();
  const DType from = r.operand(node, node.operands.size() - 1).dtype();
  const bool real = type.dtype == DType::f32 || type.dtype == DType::f64;
  const auto opcode = node.op->opcode;
  if (!opcode) {
    const bool exact = real || (type.dtype == DType::i64 && !is_floating(from));
    return exact ? Better(full(r.builder(), type.shape, type.dtype, x[0])) : std::nullopt;
  }
  if (!real && type.dtype != DType::boolean) return std::nullopt;
  return full(r.builder(), type.shape, type.dtype, compute<double>(*opcode, x[0], x[1], x[2]));
}

Better simplify_power(Expr x, double exponent) {
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (!is_floating(x.dtype())) return std::nullopt;
  if (exponent == 0.5) return sqrt(x);
  if (exponent == -0.5) return rsqrt(x);
  return exponent == -1 ? Better(pointwise("reciprocal", {x})) : std::nullopt;
}

Better drop_identities(Rewriter& r, const Node& node, Opcode opcode) {
  const Expr a = r.operand(node, 0);
  if (opcode == Opcode::neg) {
    const auto inner = r.made_by(a, Opcode::neg);
    return inner ? Better(r.operand(*inner, 0)) : std::nullopt;
  }
  if (node.operands.size() < 2) return std::nullopt;
  const Expr b = r.operand(node, 1);
  const auto first = r.number(a);
  const auto second = r.number(b);
  const bool times =
      opcode == Opcode::mul || (opcode == Opcode::logical_and && a.dtype() == DType::boolean);
  if (opcode == Opcode::where && first) return *first != 0 ? b : r.operand(node, 2);
  if (opcode == Opcode::pow && second) return simplify_power(a, *second);
  if ((times || opcode == Opcode::div) && second == 1) return a;
  if ((opcode == Opcode::add || opcode == Opcode::sub) && second == 0) return a;
  if ((times && first == 1) || (opcode == Opcode::add && first == 0)) return b;
  return std::nullopt;
}

Better simplify_pointwise(Rewriter& r, const Node& node) {
  if (const Better folded = fold_constants(r, node)) return folded;
  if (const Better smaller = work_before_expanding(r, node)) return smaller;
  if (node.op->opcode) {
    const Better same = drop_identities(r, node, *node.op->opcode);
    return same ? Better(expand(*same, r.result(node).shape())) : std::nullopt;
  }
  // A cast to a wider floating type and back changes nothing.
  const Expr x = r.operand(node, 0);
  const auto inner = r.made_by(x, Builtin::cast);
  if (!inner) return std::nullopt;
  const Expr original = r.operand(*inner, 0);
  const bool wider =
      is_floating(x.dtype()) && element_bytes(x.dtype()) > element_bytes(original.dtype());
  return wider && is_floating(original.dtype()) ? Better(original) : std::nullopt;
}

/// The sum of something that repeats is a multiple.
Better sum_of_repeats(Rewriter& r, Expr x, const Dims& dims, const Shape& shape) {
  Better distinct;
  if (const auto expanded = r.made_by(x, Builtin::expand)) distinct = r.operand(*expanded, 0);
  if (const auto literal = r.made_by(x, Builtin::full))
    distinct = scalar_like(x, literal_of(*literal));
  if (!distinct) return std::nullopt;
  const Expr once = with_rank(*distinct, x.rank());
  Size repeats = 1;
  for (const int dim : dims) repeats = repeats * (once.size(dim) == 1 ? x.size(dim) : 1);
  return expand(sum(once, dims) * scalar_like(x, repeats), shape);
}

Better simplify_sum(Rewriter& r, const Node& node) {
  const Expr x = r.operand(node, 0);
  const Dims dims = r.signature(node).dims();
  const Shape shape = r.result(node).shape();
  if (x.dtype() != accumulator_type(x.dtype()))
    return std::nullopt;  // a regrouped sum may overflow
  // With no terms, a factor that is taken out could make 0 times infinity.
  const auto can_be_zero = [&](int dim) {
    const Size& size = x.size(dim);
    return size == 0 || has_data_size(size) ||
           std::ranges::any_of(size.symbols(), &Symbol::may_be_empty);
  };
  if (std::ranges::any_of(dims, can_be_zero)) return std::nullopt;
  if (const Better multiple = sum_of_repeats(r, x, dims, shape)) return multiple;
  if (const auto negated = r.made_by(x, Opcode::neg)) return -sum(r.operand(*negated, 0), dims);

  // A factor that is constant along the sum moves outside. That often leaves a sum which another
  // gradient needs too.
  const auto scaled = r.made_by(x, Opcode::mul);
  for (std::size_t i = 0; scaled && i < 2; ++i) {
    const Expr scale = r.operand(*scaled, i);
    const auto constant = [&](int dim) {
      return x.rank() - dim > scale.rank() || scale.size(dim - x.rank()) == 1;
    };
    if (std::ranges::all_of(dims, constant)) {
      return sum(with_rank(r.operand(*scaled, 1 - i), x.rank()), dims) * scale;
    }
  }
  // Rows that a reshape merged are summed before it, in the loop that makes them.
  const auto merged = r.made_by(x, Builtin::reshape);
  if (merged && x.rank() == 2 && dims == Dims{0}) {
    const Expr rows = r.operand(*merged, 0);
    if (rows.rank() > 2 && rows.size(-1) == x.size(1)) {
      return reshape(sum(rows, row_major(rows.rank() - 1)), shape);
    }
  }
  return std::nullopt;
}

/// A source that is longer than its target is summed apart from it, which can be done in chunks.
Better simplify_scatter(Rewriter& r, const Node& node) {
  const Expr target = r.operand(node, 0);
  const int dim = r.signature(node).dim();
  Expr index = r.operand(node, 1);
  Expr source = r.operand(node, 2);
  if (r.builder().hint(source.size(dim)) <= r.builder().hint(target.size(dim))) return std::nullopt;

  // Counting with an index that repeats along a dimension gives counts that repeat along it.
  const auto repeated = r.made_by(index, Builtin::expand);
  if (const auto literal = r.made_by(source, Builtin::full); literal && repeated) {
    Shape distinct = with_rank(r.operand(*repeated, 0), index.rank()).shape();
    distinct[dim] = index.size(dim);
    index = expand(r.operand(*repeated, 0), distinct);
    source = full(r.builder(), distinct, source.dtype(), literal_of(*literal));
  }
  Shape shape = source.shape();
  shape[dim] = target.size(dim);
  const Expr sums = r.builder().node("koila::scatter_sum", {widened(source), index},
                                     {{"dim", Size(dim)}, {"shape", shape}});
  return cast(widened(target) + sums, target.dtype());
}

Better simplify_node(Rewriter& r, const Node& node) {
  if (node.op->is(Builtin::scatter_add)) return simplify_scatter(r, node);
  if (node.op->view) return simplify_view(r, node);
  if (node.op->is_pointwise()) return simplify_pointwise(r, node);
  if (node.op->is(Builtin::reduce) && node.op->combiner == Sink::sum) return simplify_sum(r, node);
  return std::nullopt;
}

}  // namespace

Graph simplify(Graph graph) { return Rewriter::run(std::move(graph), simplify_node); }

}  // namespace koila
