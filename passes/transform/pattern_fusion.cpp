#include "passes/transform/pattern_fusion.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "compiler/ir/operator.h"
#include "compiler/ops/math.h"
#include "passes/transform/rewriter.h"

namespace koila {
namespace {

using Better = std::optional<Expr>;

/// A number times some values.
struct ScaledProduct {
  double coefficient = 1;
  std::vector<Expr> factors;
};

/// Opens products at most `depth` deep, and never opens `atom`.
void collect(Rewriter& r, Expr x, Better atom, int depth, ScaledProduct& product) {
  const bool opens = depth > 0 && !(atom && atom->id == x.id);
  const auto times = opens ? r.made_by(x, Opcode::mul) : std::nullopt;
  const auto over = opens ? r.made_by(x, Opcode::div) : std::nullopt;
  const auto divisor = over ? r.number(r.operand(*over, 1)) : std::nullopt;
  if (const auto number = r.number(x)) {
    product.coefficient *= *number;
  } else if (times) {
    collect(r, r.operand(*times, 0), atom, depth - 1, product);
    collect(r, r.operand(*times, 1), atom, depth - 1, product);
  } else if (over && divisor) {
    product.coefficient /= *divisor;
    collect(r, r.operand(*over, 0), atom, depth - 1, product);
  } else {
    product.factors.push_back(x);
  }
}

ScaledProduct product_of(Rewriter& r, Expr x, Better atom, int depth) {
  ScaledProduct product;
  collect(r, x, atom, depth, product);
  return product;
}

/// Equal but for the rounding of a literal of x's type.
bool near(double a, double b, Expr x) {
  return std::abs(a - b) <= std::abs(b) * (x.dtype() == DType::f64 ? 1e-15 : 3e-7);
}

/// y, if x is 1 + op(y).
Better under_one_plus(Rewriter& r, Expr x, Opcode op) {
  const auto add = r.made_by(x, Opcode::add);
  for (std::size_t i = 0; add && i < 2; ++i) {
    const auto inner = r.made_by(r.operand(*add, i), op);
    if (inner && r.number(r.operand(*add, 1 - i)) == 1) return r.operand(*inner, 0);
  }
  return std::nullopt;
}

/// y, if x is coefficient * y.
Better scaled_by(Rewriter& r, Expr x, double coefficient) {
  const ScaledProduct product = product_of(r, x, {}, 1);
  if (product.factors.size() != 1 || !near(product.coefficient, coefficient, x))
    return std::nullopt;
  return product.factors[0];
}

/// x, if `gate` is 1 + erf(x / sqrt(2)).
Better under_erf_gate(Rewriter& r, Expr gate) {
  const Better argument = under_one_plus(r, gate, Opcode::erf);
  return argument ? scaled_by(r, *argument, 1 / std::numbers::sqrt2) : std::nullopt;
}

/// x, if `gate` is 1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)).
Better under_tanh_gate(Rewriter& r, Expr gate) {
  const Better argument = under_one_plus(r, gate, Opcode::tanh);
  const Better cubic =
      argument ? scaled_by(r, *argument, std::sqrt(2 / std::numbers::pi)) : std::nullopt;
  const auto add = cubic ? r.made_by(*cubic, Opcode::add) : std::nullopt;
  for (std::size_t i = 0; add && i < 2; ++i) {
    const Expr x = r.operand(*add, i);
    const ScaledProduct cube = product_of(r, r.operand(*add, 1 - i), x, 3);
    if (cube.factors.size() == 3 && std::ranges::count(cube.factors, x.id, &Expr::id) == 3 &&
        near(cube.coefficient, 0.044715, x)) {
      return x;
    }
  }
  return std::nullopt;
}

Better fuse_gelu(Rewriter& r, const Node& node) {
  const auto factors = [&](Better atom) {
    ScaledProduct product;
    for (std::size_t i = 0; i < 2; ++i) collect(r, r.operand(node, i), atom, 1, product);
    return product;
  };
  for (const Expr gate : factors({}).factors) {
    const Better exact = under_erf_gate(r, gate);
    const Better x = exact ? exact : under_tanh_gate(r, gate);
    if (!x) continue;
    const ScaledProduct product = factors(x);
    if (product.coefficient == 0.5 && product.factors.size() == 2 &&
        std::ranges::count(product.factors, x->id, &Expr::id) == 1 &&
        std::ranges::count(product.factors, gate.id, &Expr::id) == 1) {
      return pointwise(exact ? "gelu" : "gelu_tanh", {*x});
    }
  }
  return std::nullopt;
}

/// where(isnan(softmax(x)), 0, softmax(x)), which is how exporters write that a row that is masked
/// whole gives zeros. Any other NaN then shows, as it does in the module.
Better fuse_safe_softmax(Rewriter& r, const Node& node) {
  const auto test = r.made_by(r.operand(node, 0), Opcode::isnan);
  auto rows = r.made_by(r.operand(node, 2), Builtin::softmax);
  if (!test || !rows || test->operands[0] != node.operands[2] ||
      r.number(r.operand(node, 1)) != 0) {
    return std::nullopt;
  }
  rows->attributes["zero_masked"] = true;
  return r.builder()[r.builder().clone(*rows, rows->operands)[0]];
}

Better fuse_bias(Rewriter& r, const Node& node) {
  for (std::size_t i = 0; i < 2; ++i) {
    const Expr y = r.operand(node, i);
    const Expr bias = r.operand(node, 1 - i);
    const auto unfolded = r.made_by(y, Builtin::reshape);
    const Expr rows = unfolded ? r.operand(*unfolded, 0) : y;
    const auto times = r.made_by(rows, Builtin::matmul);
    if (!times || times->operands.size() != 2 || !r.has_one_reader(y) || !r.has_one_reader(rows) ||
        bias.rank() == 0 || bias.rank() > y.rank()) {
      continue;
    }
    const Size columns = rows.size(-1);
    if (y.size(-1) != columns || bias.size(-1) != columns || product(bias.shape()) != columns)
      continue;
    // With a sum that depends on the input's size, the bias would stop that sum from being split.
    if (!r.operand(*times, 0).size(-1).constant()) continue;
    std::vector<ValueId> operands = times->operands;
    operands.push_back(reshape(bias, {columns}).id);
    return reshape(r.builder()[r.builder().clone(*times, operands)[0]], y.shape());
  }
  return std::nullopt;
}

Better fuse_node(Rewriter& r, const Node& node) {
  if (node.op->opcode == Opcode::mul) return fuse_gelu(r, node);
  if (node.op->opcode == Opcode::where) return fuse_safe_softmax(r, node);
  if (node.op->opcode == Opcode::add) return fuse_bias(r, node);
  return std::nullopt;
}

}  // namespace

Graph pattern_fusion(Graph graph) { return Rewriter::run(std::move(graph), fuse_node); }

}  // namespace koila
