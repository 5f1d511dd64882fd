#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "runtime/shape/dtype.h"

namespace koila {

constexpr std::size_t kMaxFileRank = 32;

/// A contiguous, little-endian tensor inside a file.
struct TensorEntry {
  std::string name;
  DType dtype = DType::f32;
  std::vector<std::int64_t> shape;
  std::int64_t offset = 0;  // from the start of the file
  std::int64_t bytes = 0;
  bool is_unsigned = false;  // `dtype` is then the signed type of its size
};

/// The size of a tensor that a file describes. Throws if a size is negative, if there are more than
/// kMaxFileRank, or if a stride would overflow, which it can even where another size is zero.
std::int64_t checked_bytes(const std::string& name, std::int64_t element_bytes,
                           const std::vector<std::int64_t>& shape);
inline std::int64_t checked_bytes(const std::string& name, DType dtype,
                                  const std::vector<std::int64_t>& shape) {
  return checked_bytes(name, element_bytes(dtype), shape);
}

}  // namespace koila
