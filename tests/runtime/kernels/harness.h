#pragma once

// Runs kernels on the device under test: the CPU, or the one that KOILA_TEST_DEVICE names.
// Tests hold CPU tensors throughout, and compute what they expect with ATen.

#include <ATen/ATen.h>
#include <ATen/core/ivalue.h>
#include <doctest/doctest.h>

#include <array>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "koila/error.h"
#include "runtime/shape/size.h"

namespace koila::testing {

using at::Tensor;
using Ints = std::vector<std::int64_t>;

constexpr std::array kFloatingTypes{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16};

/// Set by tests/gpu_source, which runs the GPU's forms on CPU tensors.
inline bool gpu_is_emulated = false;
/// True on a GPU, its stand-in, or that emulation.
bool runs_gpu_forms();

/// Calls koila::NAME, and returns the most bytes that it held beside its arguments.
std::int64_t run(const std::string& name, std::vector<c10::IValue> arguments);
/// The message of the Error that koila::NAME throws, or "" if it throws none.
std::string error_of(const std::string& name, std::vector<c10::IValue> arguments);

/// A bound of scratch.h, for the device under test and the present number of threads.
std::int64_t bytes_of(const Size& bound);
Shape shape_of(const Tensor& tensor);

/// True if the two agree to the precision of `actual`'s type, relative to the largest expected
/// value. Infinities and NaNs must be in the same places.
bool close(const Tensor& actual, const Tensor& expected);

/// Seeded choices. Making one also seeds LibTorch.
class Dice {
 public:
  Dice();
  std::int64_t between(std::int64_t low, std::int64_t high);
  bool flip() { return between(0, 1) == 1; }
  template <class Choices = Ints>
  auto pick(const Choices& choices) {
    return choices[between(0, std::ssize(choices) - 1)];
  }
  /// Sets the number of threads, until the dice are gone.
  void vary_threads();
  /// The same values, with the dimensions in any order in memory and perhaps gaps between rows.
  Tensor scrambled(const Tensor& tensor);

  Dice(const Dice&) = delete;
  Dice& operator=(const Dice&) = delete;
  ~Dice();

 private:
  std::mt19937_64 engine_{7};
  int threads_;
};

Tensor normal(at::IntArrayRef sizes, at::ScalarType type = at::kFloat);
/// The same values, with dimension 1 innermost.
Tensor channels_last(const Tensor& tensor);

}  // namespace koila::testing
