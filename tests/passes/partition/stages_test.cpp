#include <doctest/doctest.h>

#include <algorithm>
#include <set>

#include "compiler/ir/operator.h"
#include "compiler/ir/text.h"
#include "compiler/ops/math.h"
#include "runtime/cost/pipeline_loop.h"
#include "runtime/cost/simulate.h"
#include "tests/exact/job.h"
#include "tests/exact/random_graph.h"
#include "tests/exact/reference.h"

namespace koila {
namespace {

Plan& own_plan(Compiled& compiled, int rank) {
  return rank == 0 ? compiled.plan : compiled.later_stages.at(rank - 1).plan;
}

/// With `tight`, each stage has its own floor. Returns whether chunks went through the stages.
bool check_staged(const Job& job, const Problem& problem, const Compiled& compiled, bool tight,
                  double tolerance) {
  std::vector<RunReport> reports(job.size());
  job.run([&](int rank) {
    const Plan& plan = plan_of(compiled, rank);
    const std::int64_t floor =
        leanest({plan, plan.main, hints_of(plan), this_machine(false)}).peak_bytes;
    Runner runner = job.runner(compiled, problem.weights, rank, tight ? floor : 1 << 28);
    reports[rank] = run_step(runner, problem.inputs);
  });
  NamedTensors all;
  for (const RunReport& report : reports) {
    CHECK(report.restarts == 0);
    CHECK(report.peak_bytes <= report.planned_peak_bytes);
    for (const auto& [name, tensor] : report.tensors) {
      const auto [place, added] = all.emplace(name, tensor);
      CHECK((added || (name == "loss" && tensor.equal(place->second))));
    }
  }
  check_close(all, problem.wanted, tolerance);
  return std::ranges::any_of(compiled.plan.main.schedules[0].body, [](const Step& step) {
    return std::holds_alternative<Sweep>(step) &&
           std::get<Sweep>(step).kind == Sweep::Kind::pipelined;
  });
}

TEST_CASE("random graphs give the whole batch's result in stages, on every schedule") {
  const std::array jobs{Job(2), Job(3)};
  const char* asked = std::getenv("KOILA_GRAPHS");
  const std::uint32_t count = asked != nullptr ? std::stoul(asked) : 36;
  std::uint32_t pipelined = 0;
  for (std::uint32_t seed = 0; seed < count; ++seed) {
    const bool single = seed % 5 == 0;
    const Graph graph = seed % 8 == 7 && !single
                            ? random_image_graph(seed)
                            : random_graph(seed, single ? DType::f32 : DType::f64);
    INFO("seed ", seed, "\n", to_text(graph));
    const Job& job = jobs.at(seed % 2);
    Problem problem(graph, seed);
    problem.options.stages = job.size();
    problem.options.max_chunk = 2;
    Compiled compiled;
    try {
      compiled = make_plan(problem.graph, problem.options);
    } catch (const Error& error) {
      REQUIRE(doctest::String(error.what()) == doctest::Contains("is too many"));
      continue;
    }
    pipelined += check_staged(job, problem, compiled, false, single ? 2e-3 : 1e-9) ? 1 : 0;
    for (std::size_t s = 0; s < compiled.plan.main.schedules.size(); ++s) {
      CAPTURE(s);
      Compiled one = compiled;
      for (int rank = 0; rank < job.size(); ++rank) {
        own_plan(one, rank).main.schedules = {plan_of(compiled, rank).main.schedules[s]};
      }
      check_staged(job, problem, one, true, single ? 2e-3 : 1e-9);
    }
  }
  CHECK(pipelined >= count / 2);
}

/// Square layers with these weights, and a skip from after the first to the loss.
Graph chain(const std::vector<std::string>& weights, int width = 64) {
  Graph graph{.hints = {{"N", 8}}};
  Builder builder(graph);
  Expr x = builder.leaf(Role::input, "x", {DType::f64, {Symbol("N"), width}});
  graph.leaves[0].batch_axis = 0;
  std::map<std::string, Expr> made;
  std::vector<Expr> layers;
  for (const std::string& name : weights) {
    builder.set_source(concat("layer", layers.size()));
    if (!made.contains(name))
      made[name] = builder.leaf(Role::parameter, name, {DType::f64, {width, width}});
    x = layers.emplace_back(pointwise("tanh", {matmul(x * 0.1, made[name])}));
  }
  builder.set_source("loss");
  graph.outputs = {{"loss", reshape(mean(x * layers[0], {0, 1}), {}).id}};
  return graph;
}

std::set<std::string> names_of(const Compiled& stage) {
  std::set<std::string> names;
  for (const Weight& weight : stage.weights) names.insert(weight.name);
  return names;
}

/// The ranks that a stage sends to inside its sweeps.
std::set<std::int64_t> readers_of(const Plan& plan) {
  std::set<std::int64_t> ranks;
  for (const Step& outer : plan.main.schedules[0].body) {
    const auto* sweep = std::get_if<Sweep>(&outer);
    for (const Step& step : sweep == nullptr ? Block() : sweep->body) {
      if (!is_transfer(step)) continue;
      for (const Size& to : std::get<Shape>(std::get<Call>(step).arguments[3]))
        ranks.insert(to.evaluate({}));
    }
  }
  return ranks;
}

TEST_CASE("equal layers are divided equally, and a skip goes straight to its reader") {
  const Compiled compiled = make_plan(chain({"a", "b", "c", "d", "e", "f"}, 4096), {.stages = 3});
  CHECK(names_of(compiled) == std::set<std::string>{"a", "b"});
  CHECK(names_of(compiled.later_stages[0]) == std::set<std::string>{"c", "d"});
  CHECK(names_of(compiled.later_stages[1]) == std::set<std::string>{"e", "f"});
  CHECK(readers_of(compiled.plan) == std::set<std::int64_t>{1, 2});
}

TEST_CASE("a tied weight is on one stage, and the chunks come back to it") {
  const std::vector<std::string> weights{"tied", "b", "c", "tied"};
  const Compiled compiled = make_plan(chain(weights, 4096), {.stages = 2});
  CHECK(names_of(compiled) == std::set<std::string>{"tied"});
  CHECK(names_of(compiled.later_stages[0]) == std::set<std::string>{"b", "c"});

  Problem problem(chain(weights));
  problem.options.stages = 2;
  CHECK(check_staged(Job(2), problem, make_plan(problem.graph, problem.options), false, 1e-9));
}

TEST_CASE("the least budget of a refusal compiles, and counts the optimiser's state") {
  const Graph graph = chain({"a", "b", "c", "d"});
  const auto least = [&](int stages, Optimizer optimizer) -> std::int64_t {
    try {
      make_plan(graph, {.budget_bytes = 1, .optimizer = optimizer, .stages = stages});
    } catch (const BudgetError& error) {
      return error.required_bytes();
    }
    return 0;
  };
  constexpr std::int64_t kWeight = 64 * 64 * 8;
  const std::int64_t floor = least(2, Optimizer::adam);
  CHECK(floor - least(2, Optimizer::none) == 2 * 2 * kWeight);  // two moments of two weights
  CHECK(floor < least(1, Optimizer::adam) - (7 * kWeight));
  CHECK_NOTHROW(
      make_plan(graph, {.budget_bytes = floor, .optimizer = Optimizer::adam, .stages = 2}));
  CHECK_THROWS_AS(
      make_plan(graph, {.budget_bytes = floor - 1, .optimizer = Optimizer::adam, .stages = 2}),
      BudgetError);
}

}  // namespace
}  // namespace koila
