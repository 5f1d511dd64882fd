#include <ATen/record_function.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <doctest/doctest.h>

#include <cstdlib>
#include <string>
#include <vector>

#include "runtime/api/run_plan.h"
#include "runtime/cost/placement.h"
#include "tests/runtime/api/sample_plan.h"
#include "tests/support/scratch_folder.h"

namespace koila::sample {
namespace {

constexpr Variant kForwardOnly{.kind = Kind::inference};
constexpr std::int64_t kRowBytes = kWidth * 4;

Runner streaming_runner(const Variant& variant, std::int64_t spare, const std::string& spill = "") {
  Plan streaming = plan(variant);
  streaming.spill = spill;
  allow_streaming(streaming);
  const Machine machine = this_machine(device() != "cpu");
  const std::int64_t floor = floor_bytes({streaming, streaming.main, hints_of(streaming), machine});
  return Runner(make_engine(streaming, weights_from(weights(variant)),
                            {.budget = std::to_string(floor + spare)}));
}

NamedTensors host_batch(std::int64_t n) {
  NamedTensors inputs = batch(n);
  for (auto& [name, input] : inputs) input = input.cpu();
  return inputs;
}

TEST_CASE("inputs and outputs stream only when the budget has no room for them") {
  const ScratchFolder folder;
  for (const std::string& spill : {std::string(), folder.path().string()}) {
    CAPTURE(spill);
    Runner runner = streaming_runner(kForwardOnly, 2000 * kRowBytes, spill);
    CHECK(runner.step(batch(8)).output().device().type() == c10::Device(device()).type());

    const NamedTensors inputs = host_batch(20000);
    const RunReport report = run_step(runner, inputs);
    const at::Tensor& y = report.tensors.at("output/y");
    CHECK(y.is_cpu());
    CHECK(error(y, output(inputs.at("x"), weights().at("w").cpu())) < kClose);
    CHECK(report.restarts == 0);
    CHECK(report.peak_bytes <= report.planned_peak_bytes);
    CHECK(runner.required_bytes(shapes(1 << 30)) <= runner.budget().bytes());
  }
}

TEST_CASE("an input that is not contiguous cannot stream, and the refusal counts it whole") {
  Runner runner = streaming_runner(kForwardOnly, 100 * kRowBytes);
  const at::Tensor x = host_batch(4000).at("x").t().contiguous().t();
  CHECK_THROWS_WITH_AS(runner.step({{"x", x}}), doctest::Contains("inputs"), BudgetError);
  CHECK(runner.step({{"x", x.contiguous()}}).output().size(0) == 4000);
}

TEST_CASE("a streamed input lasts from forward to backward") {
  const Variant variant{.kind = Kind::callers_loss};
  // Room for the output, its gradient and the input's, but not for the input.
  Runner runner = streaming_runner(variant, 3 * 1100 * kRowBytes);
  const at::Tensor w = leaf_weight();
  output(batch(1000).at("x"), w).square().sum().backward();
  runner.forward(host_batch(1000)).output().square().sum().backward();
  CHECK(error(runner.parameters().at(0).grad(), w.grad()) < kClose);
}

TEST_CASE("on a GPU, a whole step is queued with no wait" * doctest::skip(device() == "cpu")) {
  static const c10::Event* gate = nullptr;
  static std::vector<bool> found_open;
  Runner runner = streaming_runner(kForwardOnly, 2000 * kRowBytes);
  const NamedTensors inputs = host_batch(4000);
  runner.step(inputs);  // to load a kernel, or to pin memory, may wait

  // About a second's work. On the stand-in for a GPU, no work ends until the host waits.
  const std::int64_t side = std::getenv("KOILA_STAND_IN") == nullptr ? 16384 : 1;
  const at::Tensor square = batch(1).at("x").new_ones({side, side});
  for (int i = 0; i < 6; ++i) square.mm(square);
  c10::Event event(c10::kCUDA);
  event.record(c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(square.device()));
  gate = &event;
  const at::CallbackHandle handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
      [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
        if (std::string_view(call.name()) == "koila::matmul") found_open.push_back(gate->query());
        return nullptr;
      }));
  const std::int64_t chunks = runner.step(inputs).chunks;
  at::removeCallback(handle);
  CHECK(chunks > 2);
  CHECK(found_open == std::vector<bool>(chunks, false));
}

}  // namespace
}  // namespace koila::sample
