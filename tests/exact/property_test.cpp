#include <doctest/doctest.h>

#include <algorithm>
#include <cstdlib>

#include "compiler/ir/text.h"
#include "compiler/ir/verify.h"
#include "passes/lower/lower.h"
#include "passes/schedule/emit.h"
#include "passes/schedule/indices.h"
#include "passes/schedule/schedule.h"
#include "runtime/cost/simulate.h"
#include "tests/exact/checked_run.h"
#include "tests/exact/random_graph.h"
#include "tests/exact/reference.h"
#include "tests/support/parse_graph.h"

namespace koila {
namespace {

/// KOILA_GRAPHS asks for a longer run.
std::uint32_t graph_count() {
  const char* text = std::getenv("KOILA_GRAPHS");
  return text != nullptr ? static_cast<std::uint32_t>(std::stoul(text)) : 60;
}

int depth_of(const Block& block) {
  int depth = 0;
  for (const Step& step : block) {
    if (const auto* sweep = std::get_if<Sweep>(&step))
      depth = std::max(depth, 1 + depth_of(sweep->body));
  }
  return depth;
}

TEST_CASE("random graphs give the whole batch's result on every schedule, in the planned memory") {
  int nested = 0;
  for (std::uint32_t seed = 0; seed < graph_count(); ++seed) {
    const bool single = seed % 3 == 0;
    const double tolerance = single ? 2e-3 : 1e-9;
    const Graph graph = random_graph(seed, single ? DType::f32 : DType::f64);
    INFO("seed ", seed, "\n", to_text(graph));
    NamedTensors leaves = random_leaves(graph, seed);
    const NamedTensors wanted = reference_step(graph, leaves, true);

    PlanOptions options = options_for(graph, true);
    options.rewrite = seed % 4 != 1;
    options.max_chunk = 3;
    Plan plan = make_plan(graph, options).plan;
    checked_run(plan, graph, leaves, wanted, tolerance);
    checked_run(plan, graph, leaves, wanted, tolerance, options.budget_bytes);

    // Graphs this small never need the planner's last resorts, so they are asked for.
    const Graph step = make_step(graph, options);
    const CostModel cost_model = cost_model_of({});
    const std::int64_t everything = schedule(step, {cost_model}).peak;
    for (const Strategy& strategy :
         {Strategy{.cost_model = cost_model, .room = everything * 3 / 4},
          Strategy{.cost_model = cost_model, .room = 0, .body_limit = 0},
          Strategy{.cost_model = cost_model,
                   .room = everything,
                   .chunk = 3,
                   .inner_chunk = 2,
                   .body_limit = 64},
          Strategy{.cost_model = cost_model, .room = 0, .split_batch = false}}) {
      INFO("room ", strategy.room, ", body limit ", strategy.body_limit);
      const Graph scheduled = schedule(step, strategy).graph;
      verify(scheduled);
      plan.main.schedules = {lower(scheduled)};
      nested += depth_of(plan.main.schedules[0].body) > 1 ? 1 : 0;
      const std::int64_t floor =
          leanest({plan, plan.main, hints_of(plan), this_machine(false)}).peak_bytes;
      checked_run(plan, graph, leaves, wanted, tolerance, floor + (seed % 2 == 0 ? 0 : 1024));
    }
  }
  CHECK(nested >= graph_count() / 2);
}

/// True if a convolution runs inside two sweeps, and so on a tile of one chunk's images.
bool tiles(const Block& block, int depth = 0) {
  return std::ranges::any_of(block, [&](const Step& step) {
    const auto* sweep = std::get_if<Sweep>(&step);
    const auto* call = std::get_if<Call>(&step);
    return sweep != nullptr ? tiles(sweep->body, depth + 1)
                            : depth > 1 && call != nullptr && call->op == "koila::conv";
  });
}

TEST_CASE("spatial tiles with halos give the whole image's result") {
  std::uint32_t tiled = 0;
  for (std::uint32_t seed = 0; seed < graph_count() / 2; ++seed) {
    const Graph graph = random_image_graph(seed);
    INFO("seed ", seed, "\n", to_text(graph));
    NamedTensors leaves = random_leaves(graph, seed);
    const NamedTensors wanted = reference_step(graph, leaves, true);
    PlanOptions options = options_for(graph, true);
    options.unchunked = true;
    Plan plan = make_plan(graph, options).plan;
    const Graph step = make_step(graph, options);
    const std::int64_t everything = schedule(step, {cost_model_of({})}).peak;
    const Graph scheduled =
        schedule(step, {.cost_model = cost_model_of({}), .room = everything / 2, .body_limit = 0})
            .graph;
    verify(scheduled);
    plan.main.schedules = {lower(scheduled)};
    tiled += tiles(plan.main.schedules[0].body) ? 1 : 0;
    const std::int64_t floor =
        leanest({plan, plan.main, hints_of(plan), this_machine(false)}).peak_bytes;
    checked_run(plan, graph, leaves, wanted, 1e-9, floor + (seed % 2 == 0 ? 0 : 4096));
  }
  CHECK(tiled >= graph_count() / 4);
}

TEST_CASE("every index that the planner could pick gives the whole image's result") {
  std::uint32_t ragged = 0;
  std::uint32_t fine_halos = 0;
  for (std::uint32_t seed = 500; seed < 500 + (graph_count() / 2); ++seed) {
    Graph graph = random_image_graph(seed);
    INFO("seed ", seed, "\n", to_text(graph));
    PlanOptions options = options_for(graph, true);
    options.unchunked = true;
    Plan plan = make_plan(graph, options).plan;
    const Graph step = make_step(graph, options);
    // It runs at a height that it was not planned for.
    graph.hints["H"] = plan.hints["H"] += seed % 4;
    NamedTensors leaves = random_leaves(graph, seed);
    const NamedTensors wanted = reference_step(graph, leaves, true);
    const Dataflow flow(step);
    for (const Splitting& splitting : inner_splittings(flow, 0)) {
      INFO(splitting.seed_names[0]);
      const auto is_ragged = [](const auto& split) { return split && split->part.ragged; };
      ragged += std::ranges::any_of(splitting.splits, is_ragged) ? 1 : 0;
      fine_halos += splitting.has_halos && splitting.grain > 1 ? 1 : 0;
      const Residency kept(flow, splitting, make_regions(flow, splitting), {cost_model_of({})});
      const Graph scheduled = emit(kept, 0, 1, [](const Graph& body, std::size_t) {
        return schedule(body, {.cost_model = cost_model_of({}), .split_batch = false}).graph;
      });
      verify(scheduled);
      plan.main.schedules = {lower(scheduled)};
      plan.max_chunk = 1 + (seed % 3);
      checked_run(plan, graph, leaves, wanted, 1e-9, options.budget_bytes);
    }
  }
  CHECK(ragged >= graph_count() / 2);
  CHECK(fine_halos >= graph_count() / 4);
}

TEST_CASE("a total that only its own merge reads lasts from chunk to chunk") {
  const Graph graph = parse_graph(R"(%x = input "x" : f32[40, 3] batch_axis 0
    %values, %indices = aten::topk(%x) {dim=0, k=2, largest=true}
    %mean, %variance = koila::moments(%x) {dims=[0]}
    output "indices" = %indices  output "variance" = %variance)");
  NamedTensors leaves = random_leaves(graph, 1);
  const NamedTensors wanted = reference_step(graph, leaves, false);
  PlanOptions options = options_for(graph, false);
  options.max_chunk = 1;
  checked_run(make_plan(graph, options).plan, graph, leaves, wanted, 1e-5);
}

TEST_CASE("a plan gives the right result at sizes that it was not made for") {
  for (std::uint32_t seed = 1000; seed < 1000 + (graph_count() / 3); ++seed) {
    Graph graph = random_graph(seed, DType::f64);
    INFO("seed ", seed, "\n", to_text(graph));
    Plan plan = make_plan(graph, options_for(graph, true)).plan;
    graph.hints = plan.hints = {{"N", seed % 2 == 0 ? 2 : 11}, {"T", 9}};
    NamedTensors leaves = random_leaves(graph, seed);
    const NamedTensors wanted = reference_step(graph, leaves, true);
    checked_run(plan, graph, leaves, wanted, 1e-9);
  }
}

TEST_CASE("the text of a scheduled graph reads back") {
  for (std::uint32_t seed = 0; seed < 10; ++seed) {
    const Graph graph = random_graph(seed, DType::f32);
    const Graph step = make_step(graph, options_for(graph, true));
    const std::string text = to_text(
        schedule(step, {.cost_model = cost_model_of({}), .room = 0, .body_limit = 0}).graph);
    CHECK(to_text(parse_graph(text)) == text);
  }
}

}  // namespace
}  // namespace koila
