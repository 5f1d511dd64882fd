#include "passes/transform/precision.h"

#include <ranges>
#include <unordered_set>

#include "compiler/ir/operator.h"
#include "compiler/ops/math.h"
#include "passes/transform/rewriter.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

std::optional<Expr> narrow_product(Rewriter& r, const Node& node, DType narrow) {
  const bool is_product = node.op->flops && node.op->combiner == Sink::sum;
  if (!is_product || r.result(node).dtype() != DType::f32) return std::nullopt;
  // One that sums nothing would be no faster, and may hold what 16 bits cannot: rotary embeddings
  // multiply positions by frequencies like this.
  const Signature signature = r.signature(node);
  if (node.op->flops(signature) == product(signature.out().shape) * 2) return std::nullopt;
  const auto rounded = [&](ValueId id) { return cast(r.builder()[id], narrow); };
  return cast(r.builder().clone_with(node, rounded)[0], DType::f32);
}

/// Such are a quantised model's products, which 16 bits would round or overflow.
std::unordered_set<ValueId> cast_to_integers(const Graph& graph) {
  std::unordered_set<ValueId> values;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if ((node.op->is(Builtin::cast) && !is_floating(graph.type(node.results[0]).dtype)) ||
        (node.op->view && values.contains(node.results[0]))) {
      values.insert(node.operands[0]);
    }
  }
  return values;
}

}  // namespace

Graph mix_precision(Graph graph, DType narrow) {
  const bool half = narrow == DType::f16;
  graph.notes.push_back(concat("--precision ", half ? "fp16" : "bf16",
                               " changes the result: matrix products and convolutions round to ",
                               half ? "float16" : "bfloat16"));
  const std::unordered_set<ValueId> whole = cast_to_integers(graph);
  return Rewriter::run(std::move(graph), [&](Rewriter& r, const Node& node) {
    const bool is_whole = !node.results.empty() && whole.contains(node.results[0]);
    return is_whole ? std::nullopt : narrow_product(r, node, narrow);
  });
}

}  // namespace koila
