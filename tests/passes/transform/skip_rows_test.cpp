#include <doctest/doctest.h>

#include "compiler/ops/layers.h"
#include "compiler/ops/scaled_attention.h"
#include "tests/passes/inspection.h"

namespace koila {
namespace {

/// Layers of causal attention, with one product each, and a loss that ignores some labels.
Graph causal_model(int layers, std::int64_t width) {
  Graph graph{.hints = {{"N", 4}, {"T", 64}}};
  Builder builder(graph);
  const Size batch = Symbol("N");
  const Size length = Symbol("T");
  Expr x = builder.leaf(Role::input, "x", f32({batch, 1, length, width}));
  const Expr labels = builder.leaf(Role::input, "labels", i64({batch, length}));
  for (Leaf& leaf : graph.leaves) leaf.batch_axis = 0;
  for (int i = 0; i < layers; ++i) {
    const Expr h = matmul(x, builder.leaf(Role::parameter, concat("w", i), f32({width, width})));
    x = x + matmul(attention_weights(h, h, {.causal = true}), h);
  }
  const Expr logits = matmul(reshape(x, {batch * length, width}),
                             builder.leaf(Role::parameter, "head", f32({width, 10})));
  const Expr loss =
      cross_entropy(logits, reshape(labels, {batch * length}), {.ignore_index = -100});
  graph.outputs = {{"loss", loss.id}};
  return graph;
}

TEST_CASE("every product gets a mask, and all layers share them") {
  const std::string shallow = work_of(make_step(causal_model(3, 256), {}));
  const std::string deep = work_of(make_step(causal_model(9, 256), {}));
  // Three for each layer and the head, less the gradient of the input.
  CHECK(count_of(deep, "masked_matmul") == (3 * (9 + 1)) - 1);
  CHECK(count_of(deep, " matmul") == 0);
  for (const char* op : {"amax", "logical_or"}) CHECK(count_of(deep, op) == count_of(shallow, op));
}

TEST_CASE("a narrow model gets no masks") {
  CHECK(count_of(work_of(make_step(causal_model(3, 16), {})), "masked_matmul") == 0);
}

}  // namespace
}  // namespace koila
