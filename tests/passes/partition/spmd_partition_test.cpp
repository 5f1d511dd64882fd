#include <doctest/doctest.h>

#include <algorithm>

#include "compiler/ir/operator.h"
#include "compiler/ir/text.h"
#include "tests/exact/job.h"
#include "tests/exact/random_graph.h"
#include "tests/exact/reference.h"
#include "tests/support/parse_graph.h"

namespace koila {
namespace {

using Shares = std::vector<std::int64_t>;

/// Even ranks run at their own floor, and odd ones with room to spare.
void check_shared(const Job& job, Problem problem, const Shares& shares, double tolerance) {
  problem.options.ranks = job.size();
  const Compiled compiled = make_plan(problem.graph, problem.options);
  std::vector<RunReport> reports(job.size());
  job.run([&](int rank) {
    const std::int64_t budget = rank % 2 == 0 ? floor_of(compiled.plan, shares, rank) : 1 << 28;
    Runner runner = job.runner(compiled, problem.weights, rank, budget);
    reports[rank] = run_step(runner, share_of(compiled.plan, problem.inputs, shares, rank));
  });
  for (int rank = 0; rank < job.size(); ++rank) {
    INFO("rank ", rank, ", with ", shares[rank], " samples");
    const RunReport& report = reports[rank];
    check_close(report.tensors, share_of(compiled.plan, problem.wanted, shares, rank), tolerance);
    CHECK(report.restarts == 0);
    CHECK(report.peak_bytes <= report.planned_peak_bytes);
    for (const auto& [name, weight] : problem.weights) {
      const auto gradient = report.tensors.find("grad/" + name);
      if (gradient == report.tensors.end()) continue;
      CHECK(gradient->second.equal(reports[0].tensors.at(gradient->first)));
    }
  }
}

TEST_CASE("random graphs give the whole batch's result on ranks with any shares and budgets") {
  const Job job(3);
  const char* asked = std::getenv("KOILA_GRAPHS");
  for (std::uint32_t seed = 0; seed < (asked != nullptr ? std::stoul(asked) : 48); ++seed) {
    const bool single = seed % 5 == 0;
    const Graph graph = seed % 8 == 7 && !single
                            ? random_image_graph(seed)
                            : random_graph(seed, single ? DType::f32 : DType::f64);
    INFO("seed ", seed, "\n", to_text(graph));
    const std::int64_t batch = graph.hints.at("N");
    Shares shares{seed / 3 % 2, 1, batch - 1 - (seed / 3 % 2)};
    std::ranges::rotate(shares, shares.begin() + (seed % 3));
    check_shared(job, Problem(graph, seed), shares, single ? 2e-3 : 1e-9);
  }
}

TEST_CASE("each rank skips the rows that its share leaves out") {
  // The logarithm of a skipped row is infinite, and its gradient must not reach the bias.
  const Graph graph = parse_graph(R"(dim N = 7
    %x = input "x" : f64[N, 5, 256] batch_axis 0
    %counts = input "counts" : bool[N, 4, 1] batch_axis 0
    %w = parameter "w" : f64[256, 256]
    %b = parameter "b" : f64[256]
    %rows = aten::reshape(%x) {shape=[5*N, 256]}
    %h = aten::matmul(%rows, %w, %b)
    %square = aten::mul(%h, %h)
    %log = aten::log(%square)
    %apart = aten::reshape(%log) {shape=[N, 5, 256]}
    %later = aten::narrow(%apart) {dim=1, start=1, length=4}
    %zero = aten::full() {dtype=f64, shape=[], value=0.0}
    %y = aten::where(%counts, %later, %zero)
    %s = aten::sum(%y) {dims=[0, 1, 2]}
    %loss = aten::reshape(%s) {shape=[]}
    output "loss" = %loss)");
  const Problem problem(graph);
  REQUIRE(to_text(make_step(graph, problem.options)).find("masked_matmul") != std::string::npos);
  check_shared(Job(3), problem, {4, 0, 3}, 1e-6);
}

TEST_CASE("a batch that is joined or cut is shared out again") {
  const Job job(3);
  const Graph graph = parse_graph(R"(dim N = 7
    %x = input "x" : f64[N, 3] batch_axis 0
    %w = parameter "w" : f64[3, 3]
    %tail = aten::narrow(%x) {dim=0, start=1, length=(N - 1)}
    %all = aten::cat(%x, %tail) {dim=0}
    %y = aten::matmul(%all, %w)
    %z = aten::tanh(%y)
    %total = aten::sum(%z) {dims=[0, 1]}
    %loss = aten::reshape(%total) {shape=[]}
    output "loss" = %loss)");
  for (const Shares& shares : {Shares{1, 0, 6}, Shares{3, 2, 2}}) {
    check_shared(job, Problem(graph), shares, 1e-9);
  }
}

TEST_CASE("the best of a batch keep their places, and the first of equals wins on any rank") {
  const Job job(3);
  Problem problem(parse_graph(R"(dim N = 6
    %x = input "x" : f64[N, 2] batch_axis 0
    %values, %places = aten::topk(%x) {dim=0, k=4, largest=true}
    output "places" = %places)"));
  problem.inputs["x"].fill_(-HUGE_VAL)[4].fill_(1);
  for (const std::int64_t row : {0, 1, 2, 3})
    problem.wanted["output/places"][row].fill_((row + 4) % 5);  // 4, 0, 1, 2
  check_shared(job, problem, {1, 0, 5}, 0);
}

std::vector<std::string> collectives_of(const Graph& graph) {
  PlanOptions options;
  options.ranks = 2;
  std::vector<std::string> names;
  for (const Node& node : make_step(graph, options).nodes) {
    if (node.op->name.starts_with("koila::all_")) names.push_back(node.op->name);
  }
  return names;
}

TEST_CASE("a summed loss meets twice: for its value, and for all gradients together") {
  const Graph graph = parse_graph(R"(dim N = 8
    %x = input "x" : f32[N, 3] batch_axis 0
    %w = parameter "w" : f32[3, 3]
    %h = aten::matmul(%x, %w)
    %y = aten::matmul(%h, %w)
    %z = aten::tanh(%y)
    %total = aten::sum(%z) {dims=[0, 1]}
    %loss = aten::reshape(%total) {shape=[]}
    output "loss" = %loss)");
  CHECK(collectives_of(graph) ==
        std::vector<std::string>{"koila::all_reduce", "koila::all_reduce_buckets"});
}

}  // namespace
}  // namespace koila
