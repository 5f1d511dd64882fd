#pragma once

#include <cstdint>
#include <ostream>
#include <string>
#include <vector>

#include "runtime/io/tensor_entry.h"

namespace koila {

/// How a data file stores a number. There are more of these than a plan has types.
struct NumberType {
  enum class Kind : std::uint8_t { floating, bfloat, integer, unsigned_integer, boolean };
  Kind kind = Kind::floating;
  std::int64_t bytes = 4;
  bool big_endian = false;

  bool operator==(const NumberType&) const = default;
};

NumberType number_type(DType dtype);
/// As DType prints, for the types that it has.
std::ostream& operator<<(std::ostream& out, const NumberType& type);

/// Where an array's elements lie in a file.
struct StoredArray {
  NumberType type;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;  // in elements, and none is negative
  std::int64_t offset = 0;            // from the start of the file

  /// Of its elements, if they lay end to end. Throws Error where checked_bytes does.
  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] bool is_contiguous() const;
};

/// An array in C order. Throws Error where checked_bytes does.
StoredArray contiguous_array(NumberType type, std::vector<std::int64_t> shape, std::int64_t offset);

}  // namespace koila
