// A kernel that runs out of memory, in each of the ways that ATen and CUDA's libraries do.

#include <ATen/ops/empty.h>
#include <doctest/doctest.h>
#include <torch/library.h>

#include <functional>
#include <string>

#include "runtime/api/run_plan.h"
#include "tests/runtime/api/sample_plan.h"
#include "tests/support/bytes.h"

namespace koila::sample {
namespace {

std::function<void(const at::Tensor& chunk)> before_tanh;

TORCH_LIBRARY_FRAGMENT(koila, library) {
  library.def("tanh_for_tests(Tensor chunk) -> Tensor", [](const at::Tensor& chunk) {
    before_tanh(chunk);
    return chunk.tanh();
  });
}

/// Its tanh calls before_tanh, and is said to take no scratch.
Runner hooked_runner(std::int64_t n, std::int64_t spare) {
  Plan hooked = plan({});
  for (Step& step : std::get<Sweep>(hooked.main.schedules[0].body.back()).body) {
    Call& call = std::get<Call>(step);
    if (call.op == "aten::tanh") call.op = "koila::tanh_for_tests";
  }
  const std::int64_t least = runner({}, {}).required_bytes(shapes(n));
  return Runner(
      make_engine(hooked, weights_from(weights()), {.budget = std::to_string(least + spare)}));
}

void check_one_step_was_taken(const RunReport& report, std::int64_t n) {
  const at::Tensor w = leaf_weight();
  loss(batch(n), w).backward();
  CHECK(error(report.tensors.at("grad/w"), w.grad()) < kClose);
  CHECK(error(report.tensors.at("state/total"), batch(n).at("x").sum(0)) < kClose);
}

TEST_CASE("each library's way to say that memory ran out restarts the step in smaller chunks") {
  for (const char* message :
       {"GET was unable to find an engine to execute this computation",
        "FIND was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasSgemm(handle)`",
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`",
        "cuFFT error: CUFFT_ALLOC_FAILED", "CUDA error: out of memory",
        "CUDA driver error: out of memory", "DefaultCPUAllocator: can't allocate memory"}) {
    CAPTURE(std::string(message));
    before_tanh = [&](const at::Tensor& chunk) { TORCH_CHECK(chunk.size(0) <= 4, message); };
    Runner runner = hooked_runner(16, kMiB);
    const RunReport report = run_step(runner, batch(16));
    CHECK(report.restarts > 0);
    CHECK(report.chunks >= 4);
    check_one_step_was_taken(report, 16);
  }
}

TEST_CASE("any other error of a library ends the step at once") {
  int calls = 0;
  before_tanh = [&](const at::Tensor& /*chunk*/) {
    ++calls;
    TORCH_CHECK(false, "cuDNN error: CUDNN_STATUS_BAD_PARAM");
  };
  CHECK_THROWS_WITH_AS(hooked_runner(16, kMiB).step(batch(16)), doctest::Contains("BAD_PARAM"),
                       Error);
  CHECK(calls == 1);
}

TEST_CASE("an error that no chunk is small enough for changes nothing, and is told") {
  before_tanh = [](const at::Tensor& /*chunk*/) {
    TORCH_CHECK(false, "GET was unable to find an engine to execute this computation");
  };
  Runner runner = hooked_runner(16, kMiB);
  const std::int64_t held = runner.budget().held_bytes();
  CHECK_THROWS_WITH_AS(runner.step(batch(16)), doctest::Contains("find an engine"), BudgetError);
  CHECK_FALSE(runner.parameters().at(0).grad().defined());
  CHECK_FALSE(runner.named_buffers().at("total").any().item<bool>());
  CHECK(runner.budget().held_bytes() == held);
}

TEST_CASE("a workspace that the plan does not know of is kept inside the budget") {
  before_tanh = [](const at::Tensor& chunk) {
    at::empty({chunk.size(0), 8 * kMiB}, chunk.options().dtype(at::kByte));
  };
  // The whole batch's would take 128 MiB.
  Runner runner = hooked_runner(16, 20 * kMiB);
  const RunReport first = run_step(runner, batch(16));
  CHECK(first.restarts > 0);
  check_one_step_was_taken(first, 16);
  const RunReport second = run_step(runner, batch(16));
  CHECK(second.restarts == 0);
  CHECK(second.peak_bytes > 8 * kMiB);
}

}  // namespace
}  // namespace koila::sample
