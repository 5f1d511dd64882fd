#include <ATen/ops/ones.h>
#include <doctest/doctest.h>

#include <algorithm>
#include <cstdint>
#include <future>
#include <string>
#include <vector>

#include "runtime/api/run_plan.h"
#include "tests/runtime/api/sample_plan.h"
#include "tests/support/bytes.h"

namespace koila::sample {
namespace {

constexpr std::int64_t kWeightBytes = kWidth * kWidth * 4;
constexpr Variant kInference{.kind = Kind::inference};

TEST_CASE("required_bytes is exact, and a request too large leaves the runner usable") {
  Runner runner = tight_runner(kInference, 100);
  try {
    runner.step(batch(101));
    FAIL("it ran");
  } catch (const BudgetError& error) {
    CHECK(error.required_bytes() == runner.required_bytes(shapes(101)));
  }
  CHECK(error(runner.step(batch(100)).output(), output(batch(100).at("x"), leaf_weight())) <
        kClose);
  CHECK_THROWS_AS(tight_runner(kInference, 100, -1).step(batch(100)), BudgetError);
}

TEST_CASE("a budget below the weights is refused before they are loaded") {
  const WeightSource never = [](const Buffer&, const at::Tensor&) { FAIL("it loaded"); };
  CHECK_THROWS_WITH_AS(make_engine(plan({}), never, {.budget = "1KiB"}),
                       doctest::Contains("the least that works"), BudgetError);
}

TEST_CASE("room is left for the optimiser and the caller, and none for frozen weights") {
  const auto extra = [](const RunnerOptions& options) {
    return runner({}, options).required_bytes(shapes(8)) - runner({}, {}).required_bytes(shapes(8));
  };
  CHECK(extra({.optimizer = "adam"}) == 2 * kWeightBytes);
  CHECK(extra({.optimizer = "momentum"}) == kWeightBytes);
  CHECK(extra({.budget = "auto"}) == 2 * kWeightBytes);
  CHECK(extra({.budget = "auto", .optimizer = "sgd"}) == 0);
  CHECK(extra({.reserve_bytes = 12345}) == 12345);
  CHECK_THROWS_WITH_AS(extra({.optimizer = "lion"}), doctest::Contains("lion"), Error);
  CHECK_THROWS_AS(extra({.reserve_bytes = -1}), Error);
}

TEST_CASE("the host's tensors, and results that it keeps, are neither counted nor capped") {
  Runner runner = tight_runner(kInference, 100);
  const std::int64_t idle = runner.budget().held_bytes();
  std::vector<at::Tensor> kept{at::ones({4 * kMiB})};
  for (int i = 0; i < 20; ++i) kept.push_back(runner.step(batch(100)).output());
  CHECK(runner.budget().held_bytes() == idle);
  CHECK(kept.at(1).equal(kept.back()));
}

TEST_CASE("a runner gives its share of a budget back") {
  const MemoryBudget shared(std::to_string(kWeightBytes * 3 / 2), device());
  {
    const Runner first = runner(kInference, {.shared_budget = shared});
    CHECK(shared.held_bytes() == kWeightBytes);
    CHECK_THROWS_WITH_AS(runner(kInference, {.shared_budget = shared}),
                         doctest::Contains("other runners"), BudgetError);
  }
  CHECK(shared.held_bytes() == 0);
}

TEST_CASE("calls from many threads queue for a budget that holds about one") {
  Runner runner = tight_runner(kInference, 200, 20'000);
  std::vector<std::future<double>> clients;
  clients.reserve(6);
  for (int client = 0; client < 6; ++client) {
    clients.push_back(std::async(std::launch::async, [&runner, client] {
      double worst = 0;
      for (int i = 0; i < 15; ++i) {
        const NamedTensors inputs = batch(200 - (31 * client) - i);
        const at::Tensor wanted = output(inputs.at("x"), leaf_weight());
        worst = std::max(worst, error(runner.step(inputs).output(), wanted));
      }
      return worst;
    }));
  }
  CHECK_THROWS_AS(runner.step(batch(400)), BudgetError);
  for (auto& client : clients) CHECK(client.get() < kClose);
}

TEST_CASE("runners on different threads train inside one budget") {
  const Variant variant{.kind = Kind::callers_loss};
  const at::Tensor w = leaf_weight();
  output(batch(90).at("x"), w).sum().backward();
  // One call at a time, beside the weights and gradients of the other two runners.
  const std::int64_t bytes = runner(variant, {}).required_bytes(shapes(90)) + (5 * kWeightBytes);
  const MemoryBudget shared(std::to_string(bytes), device());
  const auto train = [&] {
    Runner runner = sample::runner(variant, {.shared_budget = shared});
    for (int i = 0; i < 15; ++i) {
      runner.zero_grad();
      runner.forward(batch(90)).output().sum().backward();
    }
    return error(runner.parameters().at(0).grad(), w.grad());
  };
  auto second = std::async(std::launch::async, train);
  auto third = std::async(std::launch::async, train);
  CHECK(train() < kClose);
  CHECK(second.get() < kClose);
  CHECK(third.get() < kClose);
}

}  // namespace
}  // namespace koila::sample
