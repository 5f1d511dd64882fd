#pragma once

// A plan written by hand, so that the runtime is tested without the compiler:
//
//   y = tanh((x @ w) * noise)    total += sum of x's rows    loss = sum(y * table[target]) / N
//
// w trains, table is frozen, total is state, and x gets a gradient. Eval mode has no noise.
// KOILA_TEST_DEVICE=cuda runs all of these tests on a GPU.

#include <cstdint>
#include <string>

#include "koila/runner.h"
#include "runtime/plan/plan.h"

namespace koila::sample {

constexpr std::int64_t kWidth = 128;  // of x and of y
constexpr std::int64_t kClasses = 5;

enum class Kind : std::uint8_t {
  own_loss,
  callers_loss,  // it has two schedules: one keeps y, and one recomputes it
  inference,
};

struct Variant {
  Kind kind = Kind::own_loss;
  bool noise = false;
  bool output_beside_loss = false;
  DType dtype = DType::f32;
};

std::string device();
Plan plan(const Variant& variant);
/// The same in every call.
NamedTensors weights(const Variant& variant = {});
/// The same in every call with these arguments.
NamedTensors batch(std::int64_t n, const Variant& variant = {});
NamedShapes shapes(std::int64_t n);

Runner runner(const Variant& variant, const RunnerOptions& options);
/// With `spare` bytes more than the least that runs a batch of n.
Runner tight_runner(const Variant& variant, std::int64_t n, std::int64_t spare = 0);

/// The model without noise, in plain LibTorch.
at::Tensor output(const at::Tensor& x, const at::Tensor& w);
at::Tensor loss(const NamedTensors& batch, const at::Tensor& w);
/// A copy of the first w that requires a gradient.
at::Tensor leaf_weight();

/// The norm of the difference, over that of `wanted`.
double error(const at::Tensor& actual, const at::Tensor& wanted);
constexpr double kClose = 1e-5;

}  // namespace koila::sample
