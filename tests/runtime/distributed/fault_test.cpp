#include <doctest/doctest.h>

#include <algorithm>

#include "compiler/ir/operator.h"
#include "compiler/ops/layers.h"
#include "runtime/memory/budget_state.h"
#include "tests/exact/job.h"
#include "tests/exact/reference.h"

namespace koila {
namespace {

/// Two layers with a centring between them, so that ranks meet in the middle of a step.
Graph centred_classifier() {
  Graph graph{.hints = {{"N", 12}}};
  Builder builder(graph);
  const Expr x = builder.leaf(Role::input, "x", {DType::f64, {Symbol("N"), 4}});
  const Expr labels = builder.leaf(Role::input, "labels", i64({Symbol("N")}));
  for (Leaf& leaf : graph.leaves) leaf.batch_axis = 0;
  const auto layer = [&](const char* name, Expr from, int width) {
    builder.set_source(name);
    const Expr weight = builder.leaf(Role::parameter, name, {DType::f64, {from.size(1), width}});
    return pointwise("tanh", {matmul(from, weight)});
  };
  const Expr hidden = layer("first", x, 16);
  const Expr scores = layer("second", hidden - mean(hidden, {0}), 64);
  graph.outputs = {{"loss", cross_entropy(scores, labels, {}).id}};
  return graph;
}

struct Pair {
  explicit Pair(bool staged) {
    (staged ? problem.options.stages : problem.options.ranks) = 2;
    compiled = make_plan(problem.graph, problem.options);
    load();
  }

  void load() {
    runners.clear();
    for (const int rank : {0, 1}) {
      runners.push_back(job.runner(compiled, problem.weights, rank, 1 << 24));
      inputs[rank] = share_of(compiled.plan, problem.inputs, shares, rank);
    }
  }

  std::vector<std::string> step() {
    return job.attempt([&](int rank) { reports[rank] = run_step(runners[rank], inputs[rank]); });
  }

  void check_right() {
    NamedTensors all = reports[0].tensors;
    all.merge(NamedTensors(reports[1].tensors));
    check_close(all, share_of(compiled.plan, problem.wanted, shares, 0), 1e-9);
  }

  /// Both ranks say this, neither has changed, and they can go on together.
  void check_refused(const std::string& words) {
    const RandomState before = runners[0].random_state();
    for (const std::string& error : step())
      CHECK(doctest::String(error) == doctest::Contains(words.c_str()));
    CHECK(runners[0].random_state() == before);
    for (const int rank : {0, 1}) {
      for (const at::Tensor& weight : runners[rank].parameters())
        CHECK_FALSE(weight.grad().defined());
      inputs[rank] = share_of(compiled.plan, problem.inputs, shares, rank);
      runners[rank].set_random_state(before);
    }
  }

  void check_usable() {
    REQUIRE(step() == std::vector<std::string>(2));
    check_right();
  }

  Job job{2};
  Problem problem{centred_classifier()};
  std::vector<std::int64_t> shares{5, 7};
  Compiled compiled;
  std::vector<Runner> runners;
  std::array<NamedTensors, 2> inputs;
  std::array<RunReport, 2> reports;
};

constexpr std::array kStaged{false, true};

TEST_CASE("whichever allocation fails on one rank, all start again and get the right result") {
  for (const bool staged : kStaged) {
    CAPTURE(staged);
    Pair pair(staged);
    int failed = 0;
    for (int n = 1;; ++n) {
      CAPTURE(n);
      pair.load();
      Ledger& ledger = pair.runners[1].budget().state().ledger();
      ledger.refuse_charge(n);
      pair.check_usable();
      if (ledger.refuse_charge(0)) break;
      ++failed;
      CHECK(pair.reports[0].restarts == 1);
      CHECK(pair.reports[1].restarts == 1);
    }
    CHECK(failed > 10);
  }
}

TEST_CASE("an error in the middle of one rank's step ends it on all, and changes nothing") {
  Pair pair(false);
  pair.inputs[1]["labels"] = pair.inputs[1]["labels"].add(1000);
  pair.check_refused("100");
  pair.check_usable();
}

TEST_CASE("ranks that do not have the same step in mind say what differs") {
  for (const bool staged : kStaged) {
    CAPTURE(staged);
    Pair pair(staged);
    pair.inputs[1].erase("labels");
    pair.check_refused("missing input 'labels'");
    pair.inputs[1]["x"] = pair.inputs[1]["x"].narrow(1, 0, 3);
    pair.check_refused("rank 1 has the input 'x' of shape");
    pair.runners[1].set_random_state({.seed = 9});
    pair.check_refused("rank 1 has the seed 9 at step 0");
    pair.check_usable();
  }
}

TEST_CASE("data-parallel ranks must start from the same weights, and one must have a sample") {
  Pair pair(false);
  pair.runners[1].parameters()[0].detach().mul_(2);
  pair.check_refused("rank 1 has weights with the digest");
  pair.load();
  for (NamedTensors& inputs : pair.inputs) {
    for (auto& [name, input] : inputs) input = input.narrow(0, 0, 0);
  }
  pair.check_refused("no rank has a sample");
  pair.check_usable();
}

TEST_CASE("one rank's budget is too small, and all hear its least") {
  for (const bool staged : kStaged) {
    CAPTURE(staged);
    Pair pair(staged);
    const NamedShapes shapes{{"x", pair.inputs[1]["x"].sizes().vec()},
                             {"labels", pair.inputs[1]["labels"].sizes().vec()}};
    const std::int64_t least = pair.runners[1].required_bytes(shapes);
    pair.runners[1] = pair.job.runner(pair.compiled, pair.problem.weights, 1, least - 1);
    pair.check_refused("the least that works is");
    pair.runners[1] = pair.job.runner(pair.compiled, pair.problem.weights, 1, least);
    pair.check_usable();
  }
}

}  // namespace
}  // namespace koila
