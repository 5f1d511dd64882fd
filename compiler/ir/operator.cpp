#include "compiler/ir/operator.h"

#include <cmath>

#include "runtime/kernels/arithmetic.h"

namespace koila {

void define(OperatorTable& table, Operator op) {
  std::string name = op.name;
  table.emplace(std::move(name), std::move(op));
}

std::optional<double> safe_filler(const Node& node, std::size_t operand, DType dtype) {
  if (operand != 1 || is_floating(dtype)) return std::nullopt;
  if (!node.op->opcode) return 0;
  return divides(*node.op->opcode) ? std::optional(1.0) : std::nullopt;
}

Factors factors_of(const Graph& graph, const Node& node) {
  const Signature signature(graph, node);
  return node.op->factors ? node.op->factors(signature) : signature.no_factors();
}

Node for_chunk(const Signature& whole, const Graph& body, std::vector<ValueId> operands,
               const Shape& result) {
  Node node = whole.node();
  node.operands = std::move(operands);
  if (node.attributes.contains("shape")) node.attributes["shape"] = result;
  if (node.op->adapt) node.op->adapt(whole, {body, node}, node.attributes);
  return node;
}

Shape shape_of(const std::vector<int>& numbers) { return {numbers.begin(), numbers.end()}; }
Shape shape_of(const std::vector<std::int64_t>& numbers) {
  return {numbers.begin(), numbers.end()};
}

Scalar literal_of(const Node& full) {
  const auto found = full.attributes.find("value");
  if (found != full.attributes.end()) {
    if (const auto* number = std::get_if<double>(&found->second)) return *number;
    if (const auto* size = std::get_if<Size>(&found->second)) return *size;
  }
  fail("the attribute 'value' is missing or is not a number");
}

bool same_literal(const Scalar& a, const Scalar& b) {
  const auto* real = std::get_if<double>(&a);
  return a == b && (real == nullptr || std::signbit(*real) == std::signbit(std::get<double>(b)));
}

}  // namespace koila
