#include <doctest/doctest.h>

#include <cstdint>
#include <functional>
#include <string>

#include "runtime/api/run_plan.h"
#include "runtime/execute/profile.h"
#include "runtime/io/safetensors.h"
#include "tests/runtime/api/sample_plan.h"
#include "tests/support/scratch_folder.h"

namespace koila::sample {
namespace {

using doctest::Contains;

constexpr std::int64_t kRow = kWidth * 4;

at::Tensor named_weight_of(const Runner& runner) { return runner.named_parameters().at("w"); }
at::Tensor total_of(const Runner& runner) { return runner.named_buffers().at("total"); }

TEST_CASE("a step gives the whole batch's results at any budget, and takes what was planned") {
  const NamedTensors inputs = batch(100);
  const at::Tensor w = leaf_weight();
  const at::Tensor x = inputs.at("x").clone().requires_grad_();
  const at::Tensor wanted = loss({{"x", x}, {"target", inputs.at("target")}}, w);
  wanted.backward();

  for (const std::int64_t spare : {std::int64_t{0}, 50 * kRow, 5000 * kRow}) {
    CAPTURE(spare);
    Runner runner = tight_runner({}, 100, spare);
    const RunReport report = run_step(runner, inputs);
    CHECK(error(report.tensors.at("loss"), wanted) < kClose);
    CHECK(error(report.tensors.at("grad/w"), w.grad()) < kClose);
    CHECK(error(report.tensors.at("grad/x"), x.grad()) < kClose);
    CHECK(error(report.tensors.at("state/total"), x.sum(0)) < kClose);
    CHECK_FALSE(report.tensors.contains("grad/table"));
    CHECK(report.restarts == 0);
    CHECK(report.peak_bytes <= report.planned_peak_bytes);
    CHECK(report.planned_peak_bytes <= runner.budget().bytes());
    if (spare > 0) continue;
    CHECK(report.chunks == 100);
    // In longer chunks of so small a model, the bound on scratch is most of the plan.
    if (device() == "cpu") CHECK(report.peak_bytes >= report.planned_peak_bytes * 95 / 100);
  }
}

TEST_CASE("one plan takes any batch, and a strided input") {
  Runner runner = tight_runner({}, 33, 33 * kRow);
  for (const std::int64_t n : {33, 7, 1}) {
    NamedTensors inputs = batch(n);
    inputs["x"] = inputs["x"].t().contiguous().t();
    runner.zero_grad();
    CHECK(error(runner.step(inputs).loss, loss(inputs, leaf_weight())) < kClose);
  }
  CHECK_THROWS_WITH_AS(runner.step(batch(0)), Contains("input 'x' has shape [0, 128]"), Error);
  CHECK_THROWS_WITH(runner.step(batch(2, {.dtype = DType::f64})),
                    "input 'x' is f64, but the model takes f32");
}

TEST_CASE("gradients add up, and the second copy is budgeted") {
  const at::Tensor w = leaf_weight();
  loss(batch(9), w).add(loss(batch(5), w)).backward();
  Runner roomy = tight_runner({}, 9, kWidth * kRow);
  roomy.step(batch(9));
  roomy.step(batch(5));
  CHECK(error(named_weight_of(roomy).grad(), w.grad()) < kClose);

  Runner tight = tight_runner({}, 9);
  const at::Tensor kept = tight.step(batch(9)).loss;
  CHECK_THROWS_WITH_AS(tight.step(batch(9)), Contains("gradients of earlier steps"), BudgetError);
  tight.zero_grad();
  CHECK(tight.step(batch(9)).loss.equal(kept));
}

TEST_CASE("a parameter that no longer requires a gradient gets none") {
  Runner runner = sample::runner({}, {});
  named_weight_of(runner).requires_grad_(false);
  runner.step(batch(3));
  CHECK_FALSE(named_weight_of(runner).grad().defined());
}

TEST_CASE("a parameter whose data was replaced by another shape is refused") {
  Runner runner = sample::runner({}, {});
  named_weight_of(runner).set_data(named_weight_of(runner).detach().narrow(0, 0, 1));
  CHECK_THROWS_WITH_AS(runner.step(batch(3)), Contains("the weight 'w' must stay"), Error);
}

TEST_CASE("16-bit weights are summed in float32, and get gradients of their own type") {
  const Variant half{.dtype = DType::bf16};
  Runner runner = tight_runner(half, 600);
  runner.step(batch(600, half));
  const at::Tensor w = leaf_weight();
  loss(batch(600), w).backward();
  CHECK(named_weight_of(runner).grad().dtype() == named_weight_of(runner).dtype());
  CHECK(error(named_weight_of(runner).grad(), w.grad()) <
        0.01);  // 600 sums in bfloat16 would give 0.03
}

TEST_CASE("noise depends on the seed and the step, and not on the budget") {
  const Variant noisy{.noise = true};
  Runner whole = runner(noisy, {});
  Runner chunked = tight_runner(noisy, 20);
  const at::Tensor first = whole.step(batch(20)).loss;
  CHECK(error(chunked.step(batch(20)).loss, first) < kClose);
  CHECK(error(whole.step(batch(20)).loss, first) > 0.01);
  CHECK(error(runner(noisy, {.seed = 1}).step(batch(20)).loss, first) > 0.01);
  whole.set_random_state({});
  CHECK(error(whole.step(batch(20)).loss, first) < kClose);
}

TEST_CASE("eval mode has no noise and changes nothing") {
  Runner runner = sample::runner({.noise = true}, {});
  const std::int64_t training_bytes = runner.required_bytes(shapes(50));
  runner.eval();
  CHECK(runner.required_bytes(shapes(50)) < training_bytes - (kWidth * kRow));
  named_weight_of(runner).detach().mul_(2);
  CHECK(error(runner.step(batch(50)).loss, loss(batch(50), leaf_weight().mul(2))) < kClose);
  CHECK_FALSE(named_weight_of(runner).grad().defined());
  CHECK_FALSE(total_of(runner).any().item<bool>());
  CHECK(runner.random_state().step == 0);
  runner.train();
  runner.step(batch(2));
  CHECK(runner.random_state().step == 1);
}

TEST_CASE("a checkpoint holds only what training changes, and resumes exactly") {
  const ScratchFolder folder;
  const Variant noisy{.noise = true};
  Runner first = runner(noisy, {.seed = 5});
  first.step(batch(4));
  named_weight_of(first).detach().sub_(named_weight_of(first).grad());
  first.save(folder / "a");
  const SafetensorsReader file(folder / "a");
  CHECK(file.entries().size() == 2);
  CHECK(file.find("table") == nullptr);

  Runner second = runner(noisy, {});
  second.load(folder / "a");
  CHECK(second.step(batch(6)).loss.equal(first.step(batch(6)).loss));
  CHECK(total_of(second).equal(total_of(first)));

  Runner other = runner({.dtype = DType::bf16}, {});
  CHECK_THROWS_WITH_AS(other.load(folder / "a"), Contains("no 'w' of type bf16"), Error);
  CHECK_FALSE(total_of(other).any().item<bool>());
}

TEST_CASE("a profile has every call of the step") {
  Runner runner = tight_runner({.kind = Kind::inference}, 4);
  Profile profile;
  const RunReport report = run_step(runner, batch(4), &profile);
  REQUIRE(profile.events.size() == 4 * 3);
  CHECK(profile.events[1].call->op == "aten::tanh");
  CHECK(profile.events[1].own_bytes == kRow);
  CHECK(profile.events[1].live_bytes <= report.peak_bytes);
  CHECK(profile_table(profile, cost_model_of({}), 5).find("aten::tanh") != std::string::npos);
}

/// The inference plan, whose calls are matmul, tanh and map, with one of them changed.
RunReport run_changed(std::size_t index, const std::function<void(Call&)>& change) {
  Plan changed = plan({.kind = Kind::inference});
  change(std::get<Call>(std::get<Sweep>(changed.main.schedules[0].body[0]).body[index]));
  Runner runner(make_engine(changed, weights_from(weights())));
  return run_step(runner, batch(3));
}

TEST_CASE("a plan may call only pure functions") {
  for (const char* op : {"aten::tanh_", "aten::tanh.out", "aten::from_file", "aten::rand_like",
                         "aten::native_batch_norm", "aten::_unsafe_view", "aten::item"}) {
    CAPTURE(op);
    CHECK_THROWS_WITH_AS(run_changed(1, [op](Call& call) { call.op = op; }),
                         Contains("may call only"), Error);
  }
  CHECK_THROWS_WITH(run_changed(1, [](Call& call) { call.op = "aten::nonsense"; }),
                    Contains("/layer (aten::nonsense)"));
}

TEST_CASE("a call's arguments are checked against its schema") {
  CHECK_THROWS_WITH(run_changed(1, [](Call& call) { call.arguments = {1.5}; }),
                    Contains("'self' is not of type Tensor"));
  CHECK_THROWS_WITH(run_changed(1, [](Call& call) { call.arguments.clear(); }),
                    Contains("'self' is missing"));
  CHECK_THROWS_WITH(run_changed(1, [](Call& call) { call.arguments.emplace_back(true); }),
                    Contains("takes 1 arguments, not 2"));
}

TEST_CASE("a kernel may not write to an input or a weight") {
  CHECK_THROWS_WITH(run_changed(0, [](Call& call) { call.arguments[0] = call.arguments[2]; }),
                    Contains("writes to 'w'"));
  const auto into_input = [](Call& call) {
    auto& outputs = std::get<std::vector<View>>(call.arguments[0]);
    outputs.push_back(outputs.front());
    outputs.back().buffer = BufferId{0};
  };
  CHECK_THROWS_WITH(run_changed(2, into_input), Contains("writes to 'x'"));
}

TEST_CASE("a view may not leave its buffer") {
  for (const std::int64_t offset : {std::int64_t{-1}, std::int64_t{1}, INT64_MAX}) {
    const auto shift = [offset](Call& call) { std::get<View>(call.arguments[2]).offset = offset; };
    CHECK_THROWS_WITH_AS(run_changed(0, shift), Contains("outside the 16384 elements of 'w'"),
                         Error);
  }
}

TEST_CASE("a result that is a view of an argument is copied, and one of another shape refused") {
  const RunReport report = run_changed(1, [](Call& call) { call.op = "aten::alias"; });
  CHECK(error(report.tensors.at("output/y"), batch(3).at("x").mm(leaf_weight())) < kClose);
  CHECK_THROWS_WITH(run_changed(1, [](Call& call) { call.op = "aten::t"; }),
                    Contains("it returned f32 [128, "));
}

}  // namespace
}  // namespace koila::sample
