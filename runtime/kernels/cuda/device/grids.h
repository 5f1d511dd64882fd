#pragma once

// Runs the grid kernels, an item to a thread.

#include "runtime/kernels/cuda/grid_arguments.h"

namespace koila {

template <class T>
KOILA_SHARED void add_to(T* target, Wide<T> value) {
  if constexpr (kIsHalf<T>) {
    // sm_75 has no atomic sum of bfloat16.
    T seen = *target;
    for (std::uint16_t expected = ~seen.bits; seen.bits != expected;) {
      expected = seen.bits;
      seen.bits =
          atomicCAS(&target->bits, expected, convert_to<T>(convert_to<float>(seen) + value).bits);
    }
  } else if constexpr (std::is_same_v<T, std::int64_t>) {
    atomicAdd(reinterpret_cast<std::uint64_t*>(target), static_cast<std::uint64_t>(value));
  } else {
    atomicAdd(target, value);
  }
}

namespace gpu {

template <class Work, class... Types>
struct Items {
  using Arguments = GridArguments<Work>;

  KOILA_SHARED static void run(const Arguments& arguments) {
    const Grid& grid = arguments.grid;
    const std::int64_t items = grid.outer * grid.along * grid.inner;
#pragma unroll 1
    for (std::int64_t item = (blockIdx.x * blockDim.x) + threadIdx.x; item < items;
         item += gridDim.x * blockDim.x) {
      const std::int64_t line = item / grid.inner;
      arguments.work.template run<1, Types...>({.outer = line / grid.along,
                                                .along = line % grid.along,
                                                .first = item % grid.inner,
                                                .count = 1,
                                                .fault = arguments.fault});
    }
  }
};

}  // namespace gpu
}  // namespace koila
