#include <doctest/doctest.h>

#include "koila/distributed.h"
#include "runtime/collectives/c10d/backends.h"
#include "runtime/execute/tensor_file.h"
#include "runtime/plan/plan_file.h"
#include "tests/exact/job.h"
#include "tests/exact/reference.h"
#include "tests/support/parse_graph.h"

namespace koila {
namespace {

TEST_CASE("a runner takes a process group of the caller's, or works alone") {
  Problem problem(parse_graph(R"(dim N = 6
    %x = input "x" : f64[N, 3] batch_axis 0
    %w = parameter "w" : f64[3, 3]
    %y = aten::matmul(%x, %w)
    %mean, %variance = koila::moments(%y) {dims=[0, 1]}
    %loss = aten::reshape(%variance) {shape=[]}
    output "loss" = %loss)"));
  problem.options.ranks = 2;
  const Plan plan = make_plan(problem.graph, problem.options).plan;
  ScratchFolder folder;
  const std::filesystem::path path = folder.write("plan.json", to_json({plan, "weights"}));
  AtomicFile weights(folder / "weights");
  write_tensors(weights, {problem.weights});
  weights.commit();

  const auto step = [&](Runner& runner, const NamedTensors& inputs) {
    const at::Tensor loss = runner.step(inputs).loss;
    return NamedTensors{{"loss", loss}, {"grad/w", runner.named_parameters().at("w").grad()}};
  };
  problem.wanted.erase("grad/x");
  std::array<NamedTensors, 2> results;
  Job(2).run([&](int rank) {
    const auto group = open_process_group(
        {.rank = rank, .size = 2, .timeout = std::chrono::seconds(60), .file = folder / "store"});
    Runner runner = make_rank_runner(path, group, {.budget = "1MiB"});
    results.at(rank) = step(runner, share_of(plan, problem.inputs, {4, 2}, rank));
  });
  for (const NamedTensors& result : results) check_close(result, problem.wanted, 1e-9);

  ::unsetenv("WORLD_SIZE");
  Runner alone = make_rank_runner(path, make_process_group(), {.budget = "1MiB"});
  check_close(step(alone, problem.inputs), problem.wanted, 1e-9);
  CHECK_THROWS_WITH(alone.forward(problem.inputs), doctest::Contains("Call step()"));
}

}  // namespace
}  // namespace koila
