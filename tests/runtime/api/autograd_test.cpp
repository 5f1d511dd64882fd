#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <doctest/doctest.h>

#include <cstdint>
#include <vector>

#include "runtime/api/run_plan.h"
#include "tests/runtime/api/sample_plan.h"

namespace koila::sample {
namespace {

using doctest::Contains;

constexpr Variant kCallers{.kind = Kind::callers_loss};

at::Tensor weight_of(const Runner& runner) { return runner.parameters().at(0); }
at::Tensor call(Runner& runner, const at::Tensor& x) { return runner.forward({{"x", x}}).output(); }

TEST_CASE("the caller's loss reaches the parameters and the input") {
  const at::Tensor w = leaf_weight();
  const at::Tensor x = batch(40).at("x").requires_grad_();
  output(x, w).logsumexp(0).sum().backward();
  for (Runner runner : {tight_runner(kCallers, 40), sample::runner(kCallers, {})}) {
    const at::Tensor input = batch(40).at("x").requires_grad_();
    call(runner, input).logsumexp(0).sum().backward();
    CHECK(error(weight_of(runner).grad(), w.grad()) < kClose);
    CHECK(error(input.grad(), x.grad()) < kClose);
    CHECK(error(runner.named_buffers().at("total"), x.sum(0)) < kClose);
  }
}

TEST_CASE("a step can be given the outputs' gradients") {
  const at::Tensor w = leaf_weight();
  NamedTensors inputs = batch(6);
  output(inputs["x"], w).backward(inputs["x"]);
  Runner runner = tight_runner(kCallers, 6);
  CHECK_THROWS_WITH(runner.step(inputs), Contains("Call forward()"));
  CHECK_THROWS_WITH(run_step(runner, inputs), Contains("'grad/y'"));
  inputs["grad/y"] = batch(5).at("x");
  CHECK_THROWS_WITH(run_step(runner, inputs), Contains("[5, 128], but the output has [6, 128]"));
  inputs["grad/y"] = inputs["x"];
  CHECK(error(run_step(runner, inputs).tensors.at("grad/w"), w.grad()) < kClose);
  inputs["grad/why"] = inputs["x"];
  CHECK_THROWS_WITH(run_step(runner, inputs), Contains("'grad/why'"));
}

TEST_CASE("a plan's own loss can be scaled before backward") {
  const at::Tensor w = leaf_weight();
  loss(batch(9), w).div(4).backward();
  Runner runner = tight_runner({}, 9);
  runner.forward(batch(9)).loss.div(4).backward();
  CHECK(error(weight_of(runner).grad(), w.grad()) < kClose);
}

TEST_CASE("step() refuses to pass over a parameter's hook") {
  Runner runner = sample::runner({}, {});
  const unsigned hook =
      weight_of(runner).register_hook([](const at::Tensor& g) { return g.neg(); });
  CHECK_THROWS_WITH_AS(runner.step(batch(4)), Contains("'w' has a hook"), Error);
  weight_of(runner).remove_hook(hook);
  runner.step(batch(4));
  CHECK(weight_of(runner).grad().defined());
}

TEST_CASE("a gradient for an output beside the plan's own loss is an error") {
  Runner runner = sample::runner({.output_beside_loss = true}, {});
  const StepResult refused = runner.forward(batch(9));
  CHECK_THROWS_WITH(refused.loss.add(refused.output().sum()).backward(), Contains("output 'y'"));
  CHECK_FALSE(weight_of(runner).grad().defined());

  const at::Tensor w = leaf_weight();
  loss(batch(9), w).backward();
  const StepResult result = runner.forward(batch(9));
  result.loss.add(result.output().detach().sum()).backward();
  CHECK(error(weight_of(runner).grad(), w.grad()) < kClose);
}

TEST_CASE("outstanding calls that do not fit together are recomputed, with their own noise") {
  const Variant noisy{.kind = Kind::callers_loss, .noise = true};
  // Room for the sum of the gradients beside one call, but not for what ten calls keep.
  Runner tight = tight_runner(noisy, 60, kWidth * kWidth * 4);
  Runner roomy = runner(noisy, {});
  for (Runner* runner : {&tight, &roomy}) {
    at::Tensor sum = call(*runner, batch(60).at("x")).square().sum();
    for (int n = 51; n < 60; ++n) sum = sum.add(call(*runner, batch(n).at("x")).square().sum());
    sum.backward();
  }
  CHECK(roomy.budget().peak_bytes() > tight.budget().peak_bytes() * 2);
  CHECK(error(weight_of(tight).grad(), weight_of(roomy).grad()) < kClose);
  CHECK(error(tight.named_buffers().at("total"), roomy.named_buffers().at("total")) < kClose);
  CHECK(tight.random_state().step == 10);
}

TEST_CASE("one backward goes through two runners on one budget") {
  const at::Tensor first = leaf_weight();
  const at::Tensor second = leaf_weight();
  output(output(batch(30).at("x"), first), second).sum().backward();
  const std::int64_t each = runner(kCallers, {}).required_bytes(shapes(30));
  const MemoryBudget shared(std::to_string(2 * each), device());
  Runner a = runner(kCallers, {.shared_budget = shared});
  Runner b = runner(kCallers, {.shared_budget = shared});
  call(b, call(a, batch(30).at("x"))).sum().backward();
  CHECK(error(weight_of(a).grad(), first.grad()) < kClose);
  CHECK(error(weight_of(b).grad(), second.grad()) < kClose);
}

TEST_CASE("a graph can be retained, and frees its memory with or without a backward") {
  Runner runner = sample::runner(kCallers, {});
  const std::int64_t idle = runner.budget().held_bytes();
  at::Tensor sum = call(runner, batch(8).at("x")).sum();
  CHECK(runner.budget().held_bytes() > idle);
  sum.reset();
  CHECK(runner.budget().held_bytes() == idle);

  sum = call(runner, batch(8).at("x")).sum();
  sum.backward({}, true);
  const at::Tensor once = weight_of(runner).grad().clone();
  sum.backward();
  CHECK(error(weight_of(runner).grad(), once.mul(2)) < kClose);
  runner.zero_grad();
  CHECK(runner.budget().held_bytes() == idle);
}

TEST_CASE("results and their graph outlive their runner") {
  const at::Tensor x = batch(70).at("x").requires_grad_();
  const at::Tensor y = runner(kCallers, {}).forward({{"x", x}}).output();
  CHECK(error(y, output(x, leaf_weight())) < kClose);
  y.sum().backward();
  CHECK(x.grad().defined());
}

TEST_CASE("backward refuses what it cannot do exactly") {
  Runner runner = sample::runner(kCallers, {});
  const at::Tensor x = batch(4).at("x");
  const at::Tensor sum = call(runner, x).sum();
  SUBCASE("create_graph") {
    CHECK_THROWS_WITH_AS(sum.backward({}, true, true), Contains("create_graph"), Error);
  }
  SUBCASE("a changed parameter") {
    weight_of(runner).detach().add_(1);
    CHECK_THROWS_WITH_AS(sum.backward(), Contains("the weight 'w' was changed"), Error);
  }
  SUBCASE("a changed input") {
    x.add_(1);
    CHECK_THROWS_WITH_AS(sum.backward(), Contains("the input 'x' was changed"), Error);
  }
  SUBCASE("eval mode") {
    runner.eval();
    CHECK_THROWS_WITH_AS(call(runner, x.clone().requires_grad_()).sum().backward(),
                         Contains("eval mode"), Error);
  }
  CHECK_FALSE(weight_of(runner).grad().defined());
}

TEST_CASE("an input that the plan does not differentiate is not silently left out") {
  Plan without = plan(kCallers);
  for (Buffer& buffer : without.main.buffers) {
    if (buffer.role == Role::input_gradient) buffer.role = Role::temporary;
  }
  Runner runner(make_engine(without, weights_from(weights())));
  CHECK_THROWS_WITH_AS(call(runner, batch(4).at("x").requires_grad_()).sum().backward(),
                       Contains("--grad-input x"), Error);
}

TEST_CASE("with gradients off, forward keeps nothing") {
  Runner runner = sample::runner(kCallers, {});
  const std::int64_t idle = runner.budget().held_bytes();
  at::Tensor y;
  SUBCASE("no_grad") {
    const c10::NoGradGuard guard;
    y = call(runner, batch(4).at("x"));
  }
  SUBCASE("InferenceMode") {
    const c10::InferenceMode guard;
    y = call(runner, batch(4).at("x"));
  }
  CHECK_FALSE(y.requires_grad());
  CHECK(runner.budget().held_bytes() == idle);
  CHECK(error(y, output(batch(4).at("x"), leaf_weight())) < kClose);
}

}  // namespace
}  // namespace koila::sample
