#include <doctest/doctest.h>

#include "passes/schedule/regions.h"
#include "runtime/cost/simulate.h"
#include "runtime/support/fail.h"
#include "tests/passes/inspection.h"
#include "tests/support/parse_graph.h"

namespace koila {
namespace {

/// A layer, then `middle` from %h to %y, then a sum.
Graph model(const std::string& middle,
            const std::string& after = "%loss = aten::reshape(%s) {shape=[]}") {
  return parse_graph(R"(dim N = 64
    %x = input "x" : f32[N, 16] batch_axis 0
    %w = parameter "w" : f32[16, 1024]
    %h = aten::matmul(%x, %w) at "/fc" )" +
                     middle + " %s = aten::sum(%y) {dims=[0, 1]} " + after +
                     R"( output "loss" = %loss)");
}

Plan plan_of(const Graph& graph, const PlanOptions& options = {}) {
  return make_plan(graph, options).plan;
}
Setting setting_of(const Plan& plan) {
  return {plan, plan.main, hints_of(plan), this_machine(false)};
}

std::vector<std::string> barriers_of(const Graph& graph) {
  const Graph step = make_step(graph, {});
  const Dataflow flow(step);
  std::vector<std::string> barriers;
  for (const Region& region : make_regions(flow, propagate(flow, batch_seeds(step)))) {
    if (region.extent) barriers.push_back(region.barrier);
  }
  return barriers;
}

TEST_CASE("a mean loss needs one sweep and no recomputation") {
  const Plan plan =
      plan_of(model("%y = aten::sin(%h)", R"(%n = aten::full() {dtype=f32, shape=[], value=(N)}
    %mean = aten::div(%s, %n)  %loss = aten::reshape(%mean) {shape=[]})"));
  REQUIRE(plan.main.schedules[0].sweep_count == 1);
  CHECK(count_of(calls_of(plan.main.schedules[0].body), "[matmul map matmul]") == 1);
}

TEST_CASE("a loss that is not linear in the batch needs a second sweep") {
  const auto barriers = barriers_of(model(
      "%y = aten::exp(%h)", "%root = aten::sqrt(%s) %loss = aten::reshape(%root) {shape=[]}"));
  CHECK(barriers == std::vector<std::string>{"", "aten::sum needs its sum over the whole of N"});
}

TEST_CASE("batch statistics give a barrier forward and one backward") {
  const auto barriers = barriers_of(model(R"(%m, %v = koila::moments(%h) {dims=[0]} at "/norm"
    %d = aten::sub(%h, %m)  %y = aten::sin(%d) at "/sin")"));
  REQUIRE(barriers.size() == 3);
  CHECK(barriers[1] == "/norm needs its moments over the whole of N");
}

TEST_CASE("propagation works for each use: one side of x @ x.T is sliced, and the other is whole") {
  const Graph graph = model("%t = aten::permute(%h) {dims=[1, 0]}  %y = aten::matmul(%h, %t)");
  const Dataflow flow(graph);
  const Splitting splitting = propagate(flow, batch_seeds(graph));
  REQUIRE(splitting.reads[2].size() == 2);
  CHECK(splitting.reads[2][0].local);
  CHECK(!splitting.reads[2][1].local);
}

TEST_CASE("the batch survives as a major or a minor factor of a merged dimension") {
  const auto cut_after = [](const std::string& views) {
    const Graph graph = model(views + " %y = aten::exp(%r)");
    const Dataflow flow(graph);
    return cut_of(flow, propagate(flow, batch_seeds(graph)),
                  graph.nodes[graph.nodes.size() - 3].results[0]);
  };
  const Size batch = Symbol("N");
  CHECK(cut_after("%r = aten::reshape(%h) {shape=[4*N, 256]}") == Cut{0, {1, batch, 4}});
  CHECK(
      cut_after("%t = aten::permute(%h) {dims=[1, 0]} %r = aten::reshape(%t) {shape=[256, 4*N]}") ==
      Cut{1, {4, batch, 1}});
}

TEST_CASE("a view adds no bytes, and a pointwise result takes its operand's place") {
  const Graph graph = model(
      "%r = aten::reshape(%h) {shape=[4*N, 256]}  %e = aten::exp(%r)  %y = aten::softmax(%e) "
      "{dim=1, zero_masked=false}");
  const Plan plan = plan_of(graph, {.objective = {.inference = true}, .unchunked = true});
  const Schedule& schedule = plan.main.schedules[0];
  CHECK(calls_of(schedule.body) == "matmul map softmax map map");
  REQUIRE(schedule.temporaries.size() == 2);
  CHECK(bytes_of(schedule.temporaries[0]).evaluate(hints_of(plan)) == 64 * 1024 * 4);
  CHECK(bytes_of(schedule.temporaries[1]) == 4);
}

TEST_CASE("a weight's gradient has no temporary of its size") {
  const Plan plan = plan_of(model("%y = aten::sin(%h)"));
  for (const Buffer& buffer : plan.main.schedules[0].temporaries)
    CHECK(buffer.shape != Shape{16 * 1024});
}

TEST_CASE("a value that does not fit is recomputed across its barrier") {
  const Graph graph =
      model("%m = aten::sum(%h) {dims=[0]}  %d = aten::sub(%h, %m)  %y = aten::sin(%d)");
  const auto products_at = [&](std::int64_t budget) {
    const Plan plan = plan_of(graph, {.budget_bytes = budget});
    return count_of(calls_of(plan.main.schedules[choose(setting_of(plan), budget).schedule].body),
                    "matmul");
  };
  // The weight and its gradient are 128 KiB, and %h is 256 KiB.
  const std::int64_t floor = leanest(setting_of(plan_of(graph))).peak_bytes;
  CHECK(count_of(calls_of(plan_of(graph).main.schedules[0].body), "matmul") == 2);
  CHECK(products_at(floor + (64 << 10)) > 2);
}

TEST_CASE("a value that is compared with its own maximum is never recomputed") {
  const Plan plan = plan_of(
      model("%m = aten::amax(%h) {dims=[1]}  %c = aten::eq(%h, %m)  %t = aten::sum(%h) {dims=[0]}"
            "%d = aten::sin(%h)  %e = aten::mul(%d, %t)  %y = aten::where(%c, %e, %h)"));
  for (const Schedule& schedule : plan.main.schedules)
    CHECK(count_of(calls_of(schedule.body), "matmul") == 2);
}

TEST_CASE("the batch is followed past a concatenation along it") {
  const Plan plan = plan_of(parse_graph(R"(dim N = 512
    %a = input "a" : f32[N, 4] batch_axis 0
    %b = input "b" : f32[N, 4] batch_axis 0
    %w = parameter "w" : f32[4, 1024]
    %x = aten::cat(%a, %b) {dim=0}
    %h = aten::matmul(%x, %w)
    %y = aten::sin(%h)
    %s = aten::sum(%y) {dims=[0, 1]}
    output "loss" = %s)"));
  CHECK(leanest(setting_of(plan)).peak_bytes < 1024 * 1024 * 4 / 8);  // an eighth of %h
}

TEST_CASE("a plan for a small batch does not hold all pairs of a large one") {
  Graph graph = model(
      "%t = aten::permute(%h) {dims=[1, 0]}  %pairs = aten::matmul(%h, %t)"
      "%m = aten::sum(%pairs) {dims=[0]}  %d = aten::sub(%pairs, %m)  %y = aten::sin(%d)");
  graph.hints["N"] = 4;
  Plan plan = plan_of(graph);
  plan.hints["N"] = 65536;
  CHECK(leanest(setting_of(plan)).peak_bytes < std::int64_t{65536} * 65536 * 4 / 8);
}

TEST_CASE("a gradient of all pairs that comes from another input adds to both sides in chunks") {
  const Plan plan = plan_of(parse_graph(R"(dim N = 2048
    %x = input "x" : f32[N, 4] batch_axis 0
    %teacher = input "teacher" : f32[N, 4] batch_axis 0
    %w = parameter "w" : f32[4, 4]
    %h = aten::matmul(%x, %w)
    %ht = aten::permute(%h) {dims=[1, 0]}
    %ours = aten::matmul(%h, %ht)
    %tt = aten::permute(%teacher) {dims=[1, 0]}
    %theirs = aten::matmul(%teacher, %tt)
    %y = aten::mul(%theirs, %ours)
    %s = aten::sum(%y) {dims=[0, 1]}
    output "loss" = %s)"));
  CHECK(leanest(setting_of(plan)).peak_bytes < 2048 * 2048 * 4 / 8);
}

TEST_CASE("the floor is the same at any budget, and a byte less is refused") {
  const Graph graph =
      model("%m, %v = koila::moments(%h) {dims=[0]}  %d = aten::sub(%h, %m)  %y = aten::sin(%d)");
  const Plan roomy = plan_of(graph);
  const std::int64_t floor = leanest(setting_of(roomy)).peak_bytes;
  CHECK(floor < roomy.unchunked_peak_bytes / 2);
  const Plan tight = plan_of(graph, {.budget_bytes = floor});
  CHECK(leanest(setting_of(tight)).peak_bytes == floor);
  CHECK_THROWS_AS(plan_of(graph, {.budget_bytes = floor - 1}), BudgetError);
}

TEST_CASE("a batch of one keeps activations in the room of gradients that are still to come") {
  // Eight layers, each with 1 MiB of weights, of gradients and of activations.
  std::string text = R"(dim N = 1  %y0 = input "x" : f32[N, 1, 512] batch_axis 0
    %g = input "g" : f32[512, 1]  %h0 = aten::mul(%y0, %g))";
  for (int i = 0; i < 8; ++i) {
    text += concat(" %w", i, " = parameter \"w", i, "\" : f32[1, 512, 512] %m", i,
                   " = aten::matmul(%h", i, ", %w", i, ") %h", i + 1, " = aten::softmax(%m", i,
                   ") {dim=1, zero_masked=false}");
  }
  const Graph graph =
      parse_graph(text + R"( %e = aten::sin(%h8)  %s = aten::sum(%e) {dims=[0, 1, 2]}
    %loss = aten::reshape(%s) {shape=[]}  output "loss" = %loss)");
  const std::int64_t budget = plan_of(graph).unchunked_peak_bytes;
  CHECK(budget < (8 + 8 + 8) << 20);
  const Plan plan = plan_of(graph, {.budget_bytes = budget});
  const Block& chosen = plan.main.schedules[choose(setting_of(plan), budget).schedule].body;
  CHECK(count_of(calls_of(chosen), "matmul") == 8 + 8 + 7);  // nothing is recomputed
}

TEST_CASE("where one sample is too large, sweeps nest") {
  // The scores are 4 MiB for each sample.
  const Graph graph = parse_graph(R"(dim N = 2
    %x = input "x" : f32[N, 1024, 8] batch_axis 0
    %t = aten::permute(%x) {dims=[0, 2, 1]}
    %scores = aten::matmul(%x, %t)
    %p = aten::softmax(%scores) {dim=2, zero_masked=false}
    %q = aten::mul(%p, %p)
    %y = aten::matmul(%q, %x)
    output "y" = %y)");
  const Plan plan = plan_of(graph, {.objective = {.inference = true}, .budget_bytes = 2 << 20});
  CHECK(calls_of(plan.main.schedules[choose(setting_of(plan), 2 << 20).schedule].body) ==
        "[[matmul softmax map matmul]]");
}

}  // namespace
}  // namespace koila
