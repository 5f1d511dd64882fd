#include <doctest/doctest.h>
#include <sys/resource.h>

#include "runtime/cost/simulate.h"
#include "tests/exact/checked_run.h"
#include "tests/exact/reference.h"
#include "tests/support/parse_graph.h"
#include "tests/support/scratch_folder.h"

namespace koila {
namespace {

/// %h is 8 MiB, crosses two barriers, and may not be recomputed.
Graph wide_model() {
  return parse_graph(R"(dim N = 512
    %x = input "x" : f64[N, 4] batch_axis 0
    %w = parameter "w" : f64[4, 2048]
    %h = aten::matmul(%x, %w)
    %m = aten::amax(%h) {dims=[1]}
    %best = aten::eq(%h, %m)
    %t = aten::sum(%h) {dims=[0]}
    %d = aten::sub(%h, %t)
    %e = aten::sin(%d)
    %y = aten::where(%best, %d, %e)
    %s = aten::sum(%y) {dims=[0, 1]}
    %loss = aten::reshape(%s) {shape=[]}
    output "loss" = %loss)");
}

TEST_CASE("spilling") {
  const ScratchFolder folder;
  const Graph graph = wide_model();
  NamedTensors leaves = random_leaves(graph, 1);
  const NamedTensors wanted = reference_step(graph, leaves, true);
  PlanOptions options = options_for(graph, true);
  options.budget_bytes = 2 << 20;
  CHECK_THROWS_AS(make_plan(graph, options), BudgetError);
  options.spill = folder.path().string();
  const Plan plan = make_plan(graph, options).plan;

  SUBCASE("it gives the same result in a quarter of the memory, and leaves no file") {
    checked_run(plan, graph, leaves, wanted, 1e-9, options.budget_bytes);
    CHECK(std::filesystem::is_empty(folder.path()));
  }

  SUBCASE("no room on the disk is an error, and the step is untouched") {
    Runner runner(make_engine(plan, weights_from(with_role(graph, leaves, true))));
    rlimit before{};
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit small{1 << 20, before.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
    std::string message;
    try {
      runner.step(with_role(graph, leaves, false));
    } catch (const Error& error) {
      message = error.what();
    }
    setrlimit(RLIMIT_FSIZE, &before);
    CHECK(message.find("cannot spill 8 MiB to") != std::string::npos);
    CHECK(!runner.parameters().at(0).grad().defined());
    check_close(run_step(runner, with_role(graph, leaves, false)).tensors, wanted, 1e-9);
  }
}

}  // namespace
}  // namespace koila
