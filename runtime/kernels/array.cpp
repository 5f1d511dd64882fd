#include "runtime/kernels/array.h"

#include <algorithm>
#include <cstddef>
#include <utility>

namespace koila {
namespace {

/// True if the dimensions, from the innermost to the outermost, leave no gaps.
bool is_dense_in_order(const Array& array, const DimVector& order) {
  std::int64_t expected = 1;
  for (const std::int64_t dim : order) {
    if (array.sizes[dim] != 1 && array.strides[dim] != expected) {
      return element_count(array.sizes) == 0;
    }
    expected *= array.sizes[dim];
  }
  return true;
}

}  // namespace

Array contiguous_array(void* data, DType dtype, const DimVector& sizes) {
  Array array{.data = data, .dtype = dtype, .sizes = sizes, .strides = sizes};
  std::int64_t stride = 1;
  for (std::size_t dim = sizes.size(); dim-- > 0;) {
    array.strides[dim] = stride;
    stride *= sizes[dim];
  }
  return array;
}

std::int64_t element_count(std::span<const std::int64_t> sizes) {
  std::int64_t count = 1;
  for (const std::int64_t size : sizes) {
    require(size >= 0 && !__builtin_mul_overflow(count, size, &count), "a size of ", size,
            " is negative, or gives too many elements");
  }
  return count;
}

void* advance(void* data, DType dtype, std::int64_t offset) {
  return static_cast<std::byte*>(data) + (offset * element_bytes(dtype));
}

Array narrow(Array array, std::size_t dim, std::int64_t start, std::int64_t length) {
  array.data = advance(array.data, array.dtype, start * array.strides[dim]);
  array.sizes[dim] = length;
  return array;
}

Array transposed(Array array) {
  const std::size_t last = array.sizes.size() - 1;
  std::swap(array.sizes[last], array.sizes[last - 1]);
  std::swap(array.strides[last], array.strides[last - 1]);
  return array;
}

bool is_contiguous(const Array& array) {
  DimVector order;
  for (auto dim = std::ssize(array.sizes); dim-- > 0;) {
    order.push_back(dim);
  }
  return is_dense_in_order(array, order);
}

bool is_channels_last(const Array& array) {
  if (array.sizes.size() < 2) {
    return false;
  }
  DimVector order{1};
  for (auto dim = std::ssize(array.sizes); dim-- > 2;) {
    order.push_back(dim);
  }
  order.push_back(0);
  return is_dense_in_order(array, order);
}

bool is_writable(const Array& array) {
  for (std::size_t dim = 0; dim < array.sizes.size(); ++dim) {
    if (array.sizes[dim] > 1 && array.strides[dim] == 0) {
      return element_count(array.sizes) == 0;
    }
  }
  return true;
}

bool accumulates(DType total, DType part) {
  return total == part || (total == DType::f32 && (part == DType::f16 || part == DType::bf16));
}

DType compute_type(DType dtype) {
  if (!is_floating(dtype)) {
    return DType::i64;
  }
  return dtype == DType::f64 ? DType::f64 : DType::f32;
}

std::ostream& operator<<(std::ostream& out, const Array& array) {
  out << array.dtype << '[';
  for (std::size_t dim = 0; dim < array.sizes.size(); ++dim) {
    out << (dim > 0 ? ", " : "") << array.sizes[dim];
  }
  return out << ']';
}

}  // namespace koila
