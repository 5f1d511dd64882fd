// One test for every operator: types against ATen, gradients against autograd, every factor in
// chunks against whole, and scratch against the allocator.

#include <doctest/doctest.h>

#include <set>

#include "compiler/ir/operator.h"
#include "compiler/ir/text.h"
#include "tests/exact/checked_run.h"
#include "tests/exact/reference.h"
#include "tests/support/test_device.h"

namespace koila {
namespace {

Graph graph_of(const Operator& op, const Sample& sample) {
  Graph graph;
  Builder builder(graph);
  std::vector<Expr> operands;
  operands.reserve(sample.operands.size());
  for (const Type& type : sample.operands)
    operands.push_back(builder.leaf(Role::input, concat("x", operands.size()), type));
  for (const Expr result : builder.nodes(op.name, operands, sample.attributes)) {
    graph.outputs.push_back({concat("y", graph.outputs.size()), result.id});
  }
  return graph;
}

void check_sample(const Operator& op, const Sample& sample) {
  const Graph whole = graph_of(op, sample);
  INFO(to_text(whole));
  PlanOptions options =
      options_for(whole, (op.gradient || op.stops_gradient) &&
                             is_floating(whole.type(whole.outputs[0].value).dtype));
  const bool backward = !options.objective.grad_inputs.empty();
  options.objective.inference = !backward;
  options.device = test_device();
  options.rewrite = false;
  options.max_chunk = 2;
  NamedTensors leaves = random_leaves(whole, 1, sample.low, sample.high);
  const NamedTensors wanted = reference_step(whole, leaves, backward);
  constexpr double kTolerance = 2e-5;
  checked_run(make_plan(whole, options).plan, whole, leaves, wanted, kTolerance);

  const Factors factors = factors_of(whole, whole.nodes[0]);
  for (std::size_t i = 0; i < sample.operands.size(); ++i) {
    for (int dim = 0; dim < std::ssize(sample.operands[i].shape); ++dim) {
      INFO("split along dimension ", dim, " of operand ", i);
      const Size& size = sample.operands[i].shape[dim];
      if (size == 1) continue;
      Graph graph = whole;
      graph.leaves[i].batch_axis = dim;
      const RunReport report = checked_run(make_plan(graph, options).plan, graph, leaves, wanted,
                                           kTolerance, options.budget_bytes);
      // A custom gradient's further operands are gone before anything is split.
      if ((i == 0 || !op.is(Builtin::custom_gradient)) &&
          split_for(factors, factors.operands[i], {dim, {1, size, 1}})) {
        CHECK(report.chunks >= (size.evaluate({}) + 1) / 2);
      }
    }
  }
}

TEST_CASE("every operator agrees with ATen, whole and in chunks") {
  // These only appear in what the passes make, so the other operators' samples run them.
  const std::set<std::string> derived{
      "koila::avg_pool_grad", "koila::max_pool_grad", "koila::opaque_grad",
      "koila::empty",         "koila::chunk_mean",    "koila::attention_grad",
      "koila::pullback",      "koila::variable",      "koila::ctc_loss_grad"};
  for (const auto& entry : operators()) {
    const Operator& op = entry.second;
    INFO(op.name);
    CHECK((!op.samples.empty() || op.has_effect() || derived.contains(op.name)));
    for (const Sample& sample : op.samples) check_sample(op, sample);
  }
}

}  // namespace
}  // namespace koila
