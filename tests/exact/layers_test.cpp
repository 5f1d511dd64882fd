// Models whose weights do not fit the budget.

#include <doctest/doctest.h>
#include <torch/optim/adamw.h>

#include <string>

#include "koila/spill.h"
#include "runtime/cost/simulate.h"
#include "runtime/memory/file_allocations.h"
#include "runtime/support/fail.h"
#include "tests/exact/checked_run.h"
#include "tests/exact/reference.h"
#include "tests/support/parse_graph.h"
#include "tests/support/scratch_folder.h"

namespace koila {
namespace {

constexpr int kLayers = 12;
constexpr std::int64_t kMatrixBytes = std::int64_t{256} * 256 * 8;

/// Each layer is h + sin(h × w). With `packed`, a matrix is stored in a quarter of its bytes.
Graph deep_model(bool packed = false) {
  std::string text = R"(dim N = 512
    %h0 = input "x" : f64[N, 256] batch_axis 0
    %c = aten::full() {shape=[], dtype=f64, value=0.01})";
  for (int i = 0; i < kLayers; ++i) {
    const std::string n = std::to_string(i);
    text += packed ? concat("\n%p", n, " = constant \"w", n, "\" : f16[256, 256]\n%w", n,
                            " = aten::to(%p", n, ") {dtype=f64}")
                   : concat("\n%w", n, " = parameter \"w", n, "\" : f64[256, 256]");
    text += concat("\n%m", n, " = aten::matmul(%h", n, ", %w", n, ")\n%a", n, " = aten::mul(%m", n,
                   ", %c)\n%s", n, " = aten::sin(%a", n, ")\n%h", i + 1, " = aten::add(%h", n,
                   ", %s", n, ")");
  }
  return parse_graph(text + concat("\n%t = aten::sum(%h", kLayers, R"() {dims=[0, 1]}
    %loss = aten::reshape(%t) {shape=[]}
    output "loss" = %loss)"));
}

TEST_CASE("weights that train stream by layer") {
  const ScratchFolder folder;
  const Graph graph = deep_model();
  NamedTensors leaves = random_leaves(graph, 1);
  NamedTensors wanted = reference_step(graph, leaves, true);
  wanted.erase("grad/x");
  PlanOptions options{.model = "test", .budget_bytes = kLayers * kMatrixBytes * 3 / 4};
  options.optimizer = Optimizer::adam;
  options.max_chunk = 64;
  options.stream = true;
  CHECK_THROWS_AS(make_plan(graph, options), BudgetError);
  options.spill = folder.path().string();
  const Plan plan = make_plan(graph, options).plan;

  SUBCASE("each comes in once a pass for all 8 chunks, and its gradient leaves once") {
    const Setting setting{plan, plan.main, hints_of(plan), this_machine(false)};
    const Trace traced = trace(setting, choose(setting, options.budget_bytes));
    CHECK(traced.moved_weight_bytes <= 3 * kLayers * kMatrixBytes);
    CHECK(traced.moved_weight_bytes >= 2 * kLayers * kMatrixBytes);
    checked_run(plan, graph, leaves, wanted, 1e-9, options.budget_bytes);
    checked_run(plan, graph, leaves, wanted, 1e-9);
    CHECK(std::filesystem::is_empty(folder.path()));
  }

  SUBCASE("a larger budget at load keeps them") {
    const Runner runner(
        make_engine(plan, weights_from(with_role(graph, leaves, true)), {.budget = "1GiB"}));
    CHECK(runner.budget().held_bytes() >= 3 * kLayers * kMatrixBytes);
  }

  SUBCASE("gradients add up, and a guard puts an optimiser's state in files") {
    Runner runner(make_engine(plan, weights_from(with_role(graph, leaves, true))));
    runner.step(with_role(graph, leaves, false));
    runner.forward(with_role(graph, leaves, false)).loss.mul(2).backward();
    const at::Tensor weight = runner.named_parameters().at("w3");
    CHECK(at::allclose(weight.grad(), 3 * wanted.at("grad/w3")));

    const at::Tensor twin = weight.detach().clone().requires_grad_();
    twin.mutable_grad() = weight.grad().clone();
    torch::optim::AdamW({twin}).step();
    torch::optim::AdamW optimizer({weight});
    {
      const SpillGuard guard(runner, 2);
      optimizer.step();
    }
    CHECK(at::equal(weight, twin));
    auto& state = dynamic_cast<torch::optim::AdamWParamState&>(*optimizer.state().begin()->second);
    CHECK(lies_in_file(state.exp_avg().data_ptr()));
    CHECK_FALSE(lies_in_file(at::empty_like(twin).data_ptr()));
  }
}

TEST_CASE("a packed weight is unpacked where it is used") {
  const Graph graph = deep_model(true);
  NamedTensors leaves = random_leaves(graph, 2);
  const NamedTensors wanted = reference_step(graph, leaves, true);
  PlanOptions options = options_for(graph, true);
  // The input and its gradient are 4 matrices, the packed weights 3, and unpacked they would be 12.
  options.budget_bytes = 13 * kMatrixBytes;
  checked_run(make_plan(graph, options).plan, graph, leaves, wanted, 1e-9, options.budget_bytes);
}

}  // namespace
}  // namespace koila
