#include <doctest/doctest.h>

#include "compiler/ir/operator.h"
#include "compiler/ops/layers.h"
#include "tests/exact/checked_run.h"
#include "tests/exact/reference.h"

namespace koila {
namespace {

/// BatchNorm by its ghost form, or by hand over groups of 3, 2 and 2 samples.
Graph normalized(bool by_hand) {
  Graph graph;
  Builder builder(graph);
  const auto leaf = [&](Role role, const char* name, const Shape& shape) {
    return builder.leaf(role, name, {DType::f64, shape});
  };
  const Expr x = leaf(Role::input, "x", {7, 4, 5});
  graph.leaves.back().batch_axis = 0;
  const BatchNorm layer{leaf(Role::parameter, "weight", {4}), leaf(Role::parameter, "bias", {4}),
                        leaf(Role::state, "mean", {4}), leaf(Role::state, "variance", {4})};
  std::vector<Expr> parts;
  for (const Expr group : by_hand ? split(x, 0, {3, 2, 2}) : std::vector{x}) {
    parts.push_back(batch_norm(group, layer, by_hand ? Statistics::batch : Statistics::ghost).y);
  }
  const Expr y = pointwise("sin", {cat(parts, 0)});
  graph.outputs = {
      {"loss", reshape(sqrt(sum(y * y, {0, 1, 2})), {}).id}};  // a barrier, so two sweeps
  return graph;
}

TEST_CASE("ghost statistics are those of each chunk, whatever the budget") {
  const Graph ghost = normalized(false);
  NamedTensors leaves = random_leaves(ghost, 1);
  const NamedTensors wanted = reference_step(normalized(true), leaves, true);
  PlanOptions options = options_for(ghost, true);
  options.max_chunk = 3;
  options.pinned_chunk = true;
  const Plan plan = make_plan(ghost, options).plan;
  checked_run(plan, ghost, leaves, wanted, 1e-9);
  checked_run(plan, ghost, leaves, wanted, 1e-9, options.budget_bytes);
}

}  // namespace
}  // namespace koila
