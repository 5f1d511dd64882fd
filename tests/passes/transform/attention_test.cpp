#include <doctest/doctest.h>

#include <cmath>

#include "compiler/ops/scaled_attention.h"
#include "passes/transform/fuse_attention.h"
#include "passes/transform/simplify.h"
#include "runtime/cost/simulate.h"
#include "tests/passes/inspection.h"

namespace koila {
namespace {

/// Six heads of queries, and two of keys and values.
struct Model {
  explicit Model(std::int64_t length = 32) {
    graph.hints = {{"N", 2}, {"T", length}};
    for (Leaf& leaf : graph.leaves) leaf.batch_axis = 0;
  }

  Graph attend(AttentionOptions options) {
    options.grouped = true;
    return mix(attention_weights(query, key, options));
  }
  Graph mix(Expr weights) {
    graph.outputs = {{"y", matmul(weights, repeat_heads(value, 6)).id}};
    return graph;
  }
  Expr scores() { return matmul(query, transpose(repeat_heads(key, 6), 2, 3)); }

  Size batch = Symbol("N");
  Size length = Symbol("T");
  Graph graph;
  Builder builder{graph};
  Expr query = builder.leaf(Role::input, "query", f32({batch, 6, length, 8}));
  Expr key = builder.leaf(Role::input, "key", f32({batch, 2, length, 8}));
  Expr value = builder.leaf(Role::input, "value", f32({batch, 2, length, 8}));
  Expr real = builder.leaf(Role::input, "real", {DType::boolean, {batch, 1, 1, length}});
  Expr column = arange(builder, length);
  Expr row = unsqueeze(column, 1);
};

Expr both(Expr a, Expr b) { return pointwise("logical_and", {a, b}); }

/// The types of the fused operator's operands from the key on, or "" if there is none.
std::string operands_of(const Graph& model) {
  const Graph graph = fuse_attention(simplify(model));
  std::string text;
  for (const Node& node : graph.nodes) {
    for (std::size_t i = 1; node.op->name == "koila::attention" && i < node.operands.size(); ++i)
      text += i == 2 ? "" : concat(i > 1 ? " " : "", graph.type(node.operands[i]));
  }
  return text;
}

const std::string kKey = "f32[N, 2, 1, T, 8]";
const std::string kByPosition = " i64[1, 1, 1, 1, T] i64[1, 1, 1, T, 1]";
const std::string kPadding = " i64[N, 1, 1, 1, T] i64[1, 1, 1, 1, 1]";

TEST_CASE("attention keeps grouped heads apart, and masks of positions become limits") {
  Model m;
  CHECK(operands_of(m.attend({})) == kKey);
  CHECK(operands_of(m.attend({.causal = true})) == kKey + kByPosition);
  const Expr seen = expand(both(le(m.column, m.row), m.real), {m.batch, 6, m.length, m.length});
  CHECK(operands_of(m.attend({.mask = seen})) == kKey + kByPosition + kPadding);
  const Expr distance = pointwise("abs", {m.row - m.column});
  CHECK(operands_of(m.attend({.mask = lt(distance, scalar_like(distance, 5.0))})) ==
        kKey + kByPosition + kByPosition);
  const Expr scores = m.scores();
  CHECK(operands_of(m.mix(softmax(
            where(lt(m.row, m.column), scalar_like(scores, -HUGE_VAL), scores / 8.0), 3))) ==
        kKey + kByPosition);
}

TEST_CASE("attention in 16 bits has float32 scores, and still takes 16-bit operands") {
  Model m;
  for (Expr* x : {&m.query, &m.key, &m.value}) *x = -cast(*x, DType::bf16);
  const Graph graph = m.attend({});
  CHECK(count_of(to_text(graph), "bf16[N, 6, T, T]") == 1);  // the weights
  CHECK(operands_of(graph) == "bf16[N, 2, 1, T, 8]");
}

TEST_CASE("attention takes any other mask as a bias") {
  Model m;
  const Expr odd = pointwise("bitwise_xor", {m.row, m.column});
  CHECK(operands_of(m.attend({.mask = both(lt(odd, m.row), m.real)})) ==
        kKey + " f32[1, 1, 1, T, T]" + kPadding);
  const Expr scores = m.scores();
  CHECK(operands_of(m.mix(softmax(where(m.real, scores, scalar_like(scores, -1e9)), 3))) ==
        kKey + " f32[N, 1, 1, 1, T] bool[N, 1, 1, 1, T]");
}

TEST_CASE("attention stays spelled out where its weights are needed, or a fill is no mask") {
  Model m;
  const Expr weights = softmax(m.scores(), 3);
  Graph graph = m.mix(weights);
  graph.outputs.push_back({"weights", weights.id});
  CHECK(operands_of(graph).empty());
  CHECK(operands_of(m.mix(softmax(m.scores(), 2))).empty());
  const Expr scores = m.scores();
  CHECK(operands_of(m.mix(softmax(where(m.real, scores, scalar_like(scores, -5.0)), 3))).empty());
}

TEST_CASE("attention's three gradients are one call, and its memory is linear in the length") {
  const auto plan_for = [](std::int64_t length) {
    Model m(length);
    return make_plan(m.attend({.causal = true}),
                     {.objective = {.grad_inputs = {"query", "key", "value"}}})
        .plan;
  };
  const Plan plan = plan_for(1 << 14);
  CHECK(count_of(calls_of(plan.main.schedules[0].body), "attention_grad") == 1);
  CHECK(plan_for(1 << 17).unchunked_peak_bytes <= 8 * plan.unchunked_peak_bytes);
}

}  // namespace
}  // namespace koila
