#include "compiler/ir/operator.h"

#include "compiler/ops/attention.h"
#include "compiler/ops/collectives.h"
#include "compiler/ops/families.h"
#include "runtime/kernels/arithmetic.h"

namespace koila {

const OperatorTable& operators() {
  static const OperatorTable table = [] {
    OperatorTable all;
    define_attention(all);
    define_collectives(all);
    define_convolutions(all);
    define_effects(all);
    define_indexing(all);
    define_matmul(all);
    define_opaque(all);
    define_pointwise(all);
    define_pooling(all);
    define_reductions(all);
    define_rows(all);
    define_slide(all);
    define_sources(all);
    define_taps(all);
    define_suppression(all);
    define_views(all);
    return all;
  }();
  return table;
}

const Operator& find_operator(std::string_view name) {
  const auto found = operators().find(name);
  if (found == operators().end()) fail("there is no operator ", name);
  return found->second;
}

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

Shape shape_of(const std::vector<int>& numbers) { return {numbers.begin(), numbers.end()}; }
Shape shape_of(const std::vector<std::int64_t>& numbers) {
  return {numbers.begin(), numbers.end()};
}

}  // namespace koila
