#include <ATen/ops/full.h>
#include <doctest/doctest.h>

#include "passes/pipeline.h"
#include "runtime/api/run_plan.h"
#include "tests/support/parse_graph.h"

namespace koila {
namespace {

// Each y's gradient is 2^-30, which is zero in float16. Over 8 rows of twos, w's is 2^-26.
constexpr std::string_view kFaint = R"(dim N = 8
  %x = input "x" : f16[N, 4] batch_axis 0
  %w = parameter "w" : f32[4, 4]
  %narrow = aten::to(%w) {dtype=f16}
  %y = aten::matmul(%x, %narrow)
  %wide = aten::to(%y) {dtype=f32}
  %small = aten::full() {shape=[], dtype=f32, value=9.313225746154785e-10}
  %each = aten::mul(%wide, %small)
  %sum = aten::sum(%each) {dims=[0, 1]}
  output "loss" = %sum)";

TEST_CASE("the backward part of a float16 step sees the loss's scale") {
  const Plan plan = make_plan(parse_graph(kFaint), {.budget_bytes = 1 << 24}).plan;
  Runner runner(make_engine(plan, weights_from(NamedTensors{{"w", at::full({4, 4}, 1.0F)}})));
  const NamedTensors batch{{"x", at::full({8, 4}, 2, at::kHalf)}};
  const auto gradient = [&] { return runner.parameters().at(0).grad()[0][0].item<double>(); };
  const auto step_at = [&](std::optional<double> scale) {
    runner.zero_grad();
    runner.set_loss_scale(scale);
    CHECK(runner.step(batch).loss.item<double>() == 32 * 8 * 0x1p-30);
    return gradient();
  };
  CHECK(runner.scales_loss());
  CHECK(step_at(1) == 0);
  CHECK(step_at(0x1p20) == 0x1p-26);
  CHECK(step_at(0x1p50) == HUGE_VAL);
  CHECK(step_at(std::nullopt) == 0x1p-26);
  CHECK(runner.random_state().step == 4);  // the search's tries commit nothing
  CHECK_THROWS_WITH(runner.set_loss_scale(0), doctest::Contains("must be positive"));

  runner.zero_grad();
  runner.forward(batch).loss.mul(0x1p20).backward();
  CHECK(gradient() == 0x1p-6);
}

}  // namespace
}  // namespace koila
