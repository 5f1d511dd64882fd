#pragma once

// The arguments of the kernels that work along the last dimension.

#include <cstdint>

#include "runtime/kernels/loops.h"

namespace koila {

/// Dense rows of `length` elements. The arrays of `rows` are x, out and, for top-k, the indices.
struct RowWork {
  const void* x = nullptr;
  void* out = nullptr;
  DType dtype = DType::f32;
  std::int64_t length = 0;
  Nest<3> rows;
};

struct Softmax : RowWork {
  bool zero_masked = false;  // a row that is all -inf gives zeros, and not NaN
};

struct Topk : RowWork {
  std::int64_t* indices = nullptr;
  std::int64_t k = 0;
  bool largest = false;
};

}  // namespace koila
