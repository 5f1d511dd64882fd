#include <doctest/doctest.h>

#include <cstdint>
#include <functional>

#include "runtime/api/run_plan.h"
#include "runtime/memory/budget_state.h"
#include "tests/runtime/api/sample_plan.h"

namespace koila::sample {
namespace {

/// All that a step may change.
struct Snapshot {
  at::Tensor gradient;
  at::Tensor total;
  RandomState random;
  std::int64_t held_bytes;

  explicit Snapshot(const Runner& runner)
      : gradient(runner.parameters().at(0).grad().clone()),
        total(runner.named_buffers().at("total").clone()),
        random(runner.random_state()),
        held_bytes(runner.budget().held_bytes()) {}

  void check_is(const Snapshot& wanted, double tolerance) const {
    CHECK(error(gradient, wanted.gradient) <= tolerance);
    CHECK(error(total, wanted.total) <= tolerance);
    CHECK(random == wanted.random);
    CHECK(held_bytes == wanted.held_bytes);
  }
};

using Train = std::function<void(Runner&)>;

void by_step(Runner& runner) { runner.step(batch(6)); }
void by_autograd(Runner& runner) { runner.forward(batch(6)).output().square().sum().backward(); }

/// Fails each allocation of a runner's second step in turn. Returns how many there were.
int fail_each_allocation(const Variant& variant, std::int64_t spare, const Train& train,
                         bool recovers) {
  const std::int64_t gradient_bytes = kWidth * kWidth * 4;
  Runner unharmed = tight_runner(variant, 6, gradient_bytes + spare);
  train(unharmed);
  train(unharmed);
  const Snapshot right(unharmed);
  for (int n = 1;; ++n) {
    CAPTURE(n);
    Runner runner = sample::runner(variant, {.budget = std::to_string(unharmed.budget().bytes())});
    train(runner);
    const Snapshot before(runner);
    Ledger& ledger = runner.budget().state().ledger();
    ledger.refuse_charge(n);
    try {
      train(runner);
    } catch (const BudgetError&) {
      CHECK_FALSE(recovers);
      Snapshot(runner).check_is(before, 0);
      train(runner);
      Snapshot(runner).check_is(right, kClose);
      continue;
    }
    Snapshot(runner).check_is(right, kClose);
    if (ledger.refuse_charge(0)) return n - 1;
    CHECK(recovers);
  }
}

TEST_CASE("whichever allocation fails, a step restarts and is right") {
  CHECK(fail_each_allocation({.noise = true}, 1 << 20, by_step, true) > 10);
}

TEST_CASE("whichever allocation fails, forward and backward restart and are right") {
  const Variant variant{.kind = Kind::callers_loss, .noise = true};
  CHECK(fail_each_allocation(variant, 1 << 20, by_autograd, true) > 10);
}

TEST_CASE("whichever allocation fails at the floor, nothing has changed") {
  CHECK(fail_each_allocation({.noise = true}, 0, by_step, false) > 6 * 7);
}

TEST_CASE("a restart is remembered for those shapes alone") {
  Runner runner = sample::runner({}, {});
  const std::int64_t planned = run_step(runner, batch(64)).planned_peak_bytes;
  const std::int64_t other = run_step(runner, batch(63)).planned_peak_bytes;
  runner.budget().state().ledger().refuse_charge(7);
  const RunReport restarted = run_step(runner, batch(64));
  CHECK(restarted.restarts == 1);
  CHECK(restarted.planned_peak_bytes < planned);
  const RunReport next = run_step(runner, batch(64));
  CHECK(next.restarts == 0);
  CHECK(next.planned_peak_bytes == restarted.planned_peak_bytes);
  CHECK(run_step(runner, batch(63)).planned_peak_bytes == other);
}

TEST_CASE("a bad label in the last chunk changes nothing") {
  Runner runner = tight_runner({.noise = true}, 6, kWidth * kWidth * 4);
  runner.step(batch(6));
  const Snapshot before(runner);
  const NamedTensors bad = batch(6);
  bad.at("target")[5].fill_(99);
  CHECK_THROWS_WITH_AS(runner.step(bad), doctest::Contains("99"), Error);
  Snapshot(runner).check_is(before, 0);
  CHECK(runner.step(batch(6)).chunks == 6);
}

}  // namespace
}  // namespace koila::sample
