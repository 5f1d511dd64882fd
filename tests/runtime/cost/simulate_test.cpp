#include "runtime/cost/simulate.h"

#include <doctest/doctest.h>

#include <cmath>

#include "koila/error.h"
#include "runtime/plan/plan_file.h"

namespace koila {
namespace {

constexpr Machine kMachine{};

/// x is 64 bytes a sample, and the body holds a temporary of 1024 bytes a sample.
Plan small_plan() {
  const Size batch = Symbol("batch");
  const Size chunk = length_symbol(0);
  const View x{BufferId{0}, start_symbol(0) * 16, {chunk, 16}, {16, 1}};
  const View wide{BufferId{3}, 0, {chunk, 256}, {256, 1}};
  const View gradient{BufferId{2}, 0, {16}, {1}};
  Plan plan{.model = "small.onnx", .device = "cpu", .budget = "auto", .hints = {{"batch", 100}}};
  plan.main.buffers = {{"x", Role::input, DType::f32, {batch, 16}},
                       {"w", Role::parameter, DType::f32, {16}},
                       {"w", Role::gradient, DType::f32, {16}}};
  const Block body{Call{"koila::map", {wide, x, 1.5, -HUGE_VAL}, {}, 0, 0, "widen"},
                   Call{"koila::map", {gradient, wide}, {}, 128, 0, "reduce"}};
  plan.main.schedules = {{{{"widen", Role::temporary, DType::f32, {chunk * 256}}},
                          {Sweep{0, "batch", batch, "", body}},
                          1}};
  return plan;
}

std::int64_t peak_at(std::int64_t chunk) {
  return (100 * 64) + 64 + 64 + (chunk * 1024) + 128 + reserve_bytes(kMachine);
}

TEST_CASE("chunks are balanced, never padded and never dropped") {
  CHECK(chunk_count(100, 48) == 3);
  CHECK(chunk_length(100, 48, 0) == 34);
  CHECK(chunk_length(100, 48, 1) == 33);
  CHECK(chunk_length(100, 48, 2) == 33);
}

TEST_CASE("the peak is inputs, weights, gradients, one chunk and scratch") {
  Plan plan = small_plan();
  const Setting setting{plan, plan.main, hints_of(plan), kMachine};
  CHECK(leanest(setting).peak_bytes == peak_at(1));
  CHECK(choose(setting, peak_at(48)).chunks == std::vector<std::int64_t>{34});
  CHECK(choose(setting, peak_at(48)).peak_bytes == peak_at(34));
  plan.optimizer = Optimizer::adam;
  CHECK(leanest(setting).peak_bytes == peak_at(1) + (2 * 64));
}

TEST_CASE("on a GPU, room is left for holes unless that is much slower") {
  Plan plan = small_plan();
  const auto chunk_in_room_for_all = [&](std::int64_t flops_for_a_sample) {
    Block& body = std::get<Sweep>(plan.main.schedules[0].body[0]).body;
    std::get<Call>(body[0]).flops = length_symbol(0) * flops_for_a_sample;
    const Setting setting{plan, plan.main, hints_of(plan), {.cuda = true}};
    return choose(setting, fit(setting, 0, INT64_MAX)->peak_bytes).chunks.at(0);
  };
  CHECK(chunk_in_room_for_all(1'000'000'000) == 50);
  CHECK(chunk_in_room_for_all(0) == 100);  // where a second chunk doubles the time
}

TEST_CASE("a product takes its launch, its flops at its factors' rate, and its traffic") {
  Plan plan = small_plan();
  const View gradient{BufferId{2}, 0, {16}, {1}};
  const View x{BufferId{0}, 0, {100, 16}, {16, 1}};
  plan.main.buffers[0].dtype = DType::bf16;
  plan.main.schedules = {{{}, {Call{"koila::matmul", {gradient, x, x}, {}, 0, 6000}}}};
  CostModel rates = cost_model_of(kMachine);
  rates.call_seconds = 1;
  rates.product_flops_per_second = {10, 20, 30, 1000};
  rates.cache_bytes_per_second = 64;
  const Setting setting{plan, plan.main, hints_of(plan), kMachine};
  CHECK(trace(setting, {}, rates).seconds == doctest::Approx(1 + 6 + ((64 + 3200 + 3200) / 64.0)));
}

TEST_CASE("to take rows takes no longer from a larger table") {
  const auto seconds = [](std::int64_t rows) {
    Plan plan = small_plan();
    const View gradient{BufferId{2}, 0, {1, 16}, {16, 1}};
    const View table{BufferId{0}, 0, {rows, 16}, {16, 1}};
    plan.main.schedules = {{{}, {Call{"koila::take", {gradient, table}}}}};
    return leanest({plan, plan.main, hints_of(plan), kMachine}).seconds;
  };
  CHECK(seconds(100) == seconds(2));
}

TEST_CASE("a refusal names the floor and what takes the memory") {
  const Plan plan = small_plan();
  try {
    choose({plan, plan.main, hints_of(plan), kMachine}, peak_at(1) - 1);
    FAIL("it was not refused");
  } catch (const BudgetError& error) {
    CHECK(error.required_bytes() == peak_at(1));
    CHECK(std::string(error.what()).find("widen") != std::string::npos);
  }
}

TEST_CASE("a plan's JSON reads back") {
  const std::string text = to_json({small_plan(), "w.safetensors"});
  CHECK(to_json(plan_from_json(text)) == text);
}

TEST_CASE("a plan that is malformed is refused when it is read") {
  const auto refused = [](const std::string& from, const std::string& to, const char* why) {
    std::string text = to_json({small_plan(), "w.safetensors"});
    text.replace(text.find(from), from.size(), to);
    CHECK_THROWS_WITH_AS(plan_from_json(text), doctest::Contains(why), Error);
  };
  refused("\"format_version\": 1", "\"format_version\": 999", "version is 999");
  refused("w.safetensors", "../w.safetensors", "same folder");
  refused("\"view\":[3", "\"view\":[4", "does not exist");
  refused("\"extent\":\"batch\"", "\"extent\":\"$chunk0\"", "has no value");
  refused("\"sweep\":0", "\"sweep\":7", "the id 7");
  refused("\"notes\": []", "\"notes\": " + std::string(100000, '['), "nested");
  refused("\"main\"", "\"main", "not JSON");
}

}  // namespace
}  // namespace koila
