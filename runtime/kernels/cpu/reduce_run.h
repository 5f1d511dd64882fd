#pragma once

#include <cstdint>

#include "runtime/kernels/map_pass.h"

namespace koila::cpu {

/// Reduces read(0) to read(count - 1) in whatever order vectorises. NaN wins a maximum or minimum.
template <ReduceOp Kind, class T, class Reader>
T reduce_run(int count, const Reader& read) {
  T result = identity_of<T>(Kind);
  int unordered = 0;
  if constexpr (std::is_integral_v<T>) {
    for (int i = 0; i < count; ++i) {
      result = combine(Kind, result, read(i));
    }
  } else if constexpr (Kind == ReduceOp::sum) {
#pragma omp simd reduction(+ : result)
    for (int i = 0; i < count; ++i) {
      result += read(i);
    }
  } else {
    constexpr T kSign = Kind == ReduceOp::max ? 1 : -1;
    result *= kSign;
#pragma omp simd reduction(max : result) reduction(| : unordered)
    for (int i = 0; i < count; ++i) {
      const T value = kSign * read(i);
      result = value > result ? value : result;
      unordered |= static_cast<int>(is_nan(value));
    }
    result *= kSign;
  }
  return unordered != 0 ? std::numeric_limits<T>::quiet_NaN() : result;
}

}  // namespace koila::cpu
