#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "runtime/kernels/array.h"
#include "runtime/kernels/float_math.h"
#include "runtime/plan/pointwise.h"

namespace koila {

constexpr int kMaxOperands = kMaxMapInputs + kMaxMapOutputs;
/// The most dimensions that may remain after neighbours in memory have been joined.
constexpr int kMaxLoops = 12;

/// Loops over N arrays, in a form that can be passed to a CUDA kernel.
template <int N>
struct Nest {
  int rank = 0;
  std::int64_t count = 1;
  std::array<std::int64_t, kMaxLoops> sizes{};
  std::array<std::array<std::int64_t, N>, kMaxLoops> strides{};
};

/// Where each array is at one iteration of the nest.
template <int N>
KOILA_SHARED std::array<std::int64_t, N> offsets_at(const Nest<N>& nest, std::int64_t iteration) {
  std::array<std::int64_t, N> offsets{};
  for (int loop = 0; loop < nest.rank; ++loop) {
    const std::int64_t rest = loop + 1 == nest.rank ? 0 : iteration / nest.sizes[loop];
    const std::int64_t position = iteration - (rest * nest.sizes[loop]);
    for (int i = 0; i < N; ++i) {
      offsets[i] += position * nest.strides[loop][i];
    }
    iteration = rest;
  }
  return offsets;
}

#ifndef KOILA_GPU
/// One loop over several arrays. An array that is broadcast or reduced along it has stride 0.
struct Loop {
  std::int64_t size = 1;
  std::array<std::int64_t, kMaxOperands> strides{};
};

/// The innermost loop comes first.
using Loops = c10::SmallVector<Loop, 4>;

/// The fewest loops that cover `shape`, in the order of memory. Where the arrays disagree on that
/// order, the earlier array decides. Dimensions of size 1 in `shape` are left out.
Loops loops_over(const DimVector& shape, std::span<const Array* const> arrays);

template <int N>
Nest<N> nest_of(std::span<const Loop> loops) {
  Nest<N> nest;
  for (const Loop& loop : loops) {
    nest.count *= loop.size;
    nest.sizes[nest.rank] = loop.size;
    for (int i = 0; i < N; ++i) {
      nest.strides[nest.rank][i] = loop.strides[i];
    }
    ++nest.rank;
  }
  return nest;
}
#endif

}  // namespace koila
