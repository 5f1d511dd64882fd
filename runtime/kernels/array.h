#pragma once

#include <c10/util/SmallVector.h>

#include <cstdint>
#include <ostream>
#include <span>
#include <string_view>

#include "runtime/shape/dtype.h"
#include "runtime/support/fail.h"

namespace koila {

using DimVector = c10::SmallVector<std::int64_t, 6>;

/// A tensor as the kernels see it. It owns nothing, and its strides count elements.
struct Array {
  void* data = nullptr;
  DType dtype = DType::f32;
  DimVector sizes;
  DimVector strides;
};

Array contiguous_array(void* data, DType dtype, const DimVector& sizes);
std::int64_t element_count(std::span<const std::int64_t> sizes);
/// The address of the element at this offset.
void* advance(void* data, DType dtype, std::int64_t offset);
/// The part [start, start + length) of one dimension.
Array narrow(Array array, std::size_t dim, std::int64_t start, std::int64_t length);
/// Swaps the last two dimensions.
Array transposed(Array array);

bool is_contiguous(const Array& array);
/// True if [N, C, spatial...] lies in memory as a dense [N, spatial..., C].
bool is_channels_last(const Array& array);
/// False if two elements may share an address, which an output must not allow.
bool is_writable(const Array& array);
/// True for the same type, or float32 for 16 bits.
bool accumulates(DType total, DType part);
/// The type that arithmetic on `dtype` is done in: f32, f64 or i64.
DType compute_type(DType dtype);

/// Prints "f32[2, 3]".
std::ostream& operator<<(std::ostream& out, const Array& array);

/// Checks an argument of a kernel. A plan is a file, so nothing about its calls is taken on trust.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) {
    fail(parts...);
  }
}

}  // namespace koila
