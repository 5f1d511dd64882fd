#pragma once

#include <cstdint>
#include <vector>

#include "compiler/ir/graph.h"

namespace koila {

/// A tensor whose elements a file holds. Its shape is constant.
struct StoredTensor {
  Type type;
  Blob data;
};

/// Throws Error for a negative size, or for more bytes than can be counted.
Type stored_type(DType dtype, const std::vector<std::int64_t>& shape);
std::int64_t count_of(const StoredTensor& tensor);
/// A Size for an integer or a truth value, and else a double.
Scalar element_of(const StoredTensor& tensor, std::int64_t position);
/// True if there are elements, and all are the same.
bool is_uniform(const StoredTensor& tensor);
/// True if both are matrices, and one is the other's transpose bit for bit.
bool is_transpose(const StoredTensor& a, const StoredTensor& b);

/// Of a matrix.
StoredTensor transposed(const StoredTensor& tensor);

/// The row-major tensor that these strides, in elements, pick from `storage`. Nothing is copied if
/// they are row-major already. Throws Error if they reach outside it.
StoredTensor read_strided(const Type& type, const Blob& storage, std::int64_t offset,
                          const std::vector<std::int64_t>& strides);

}  // namespace koila
