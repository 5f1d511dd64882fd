#include "runtime/io/stored_array.h"

#include <algorithm>
#include <array>
#include <utility>

namespace koila {

NumberType number_type(DType dtype) {
  using enum NumberType::Kind;
  const NumberType::Kind kind = dtype == DType::bf16      ? bfloat
                                : dtype == DType::u8      ? unsigned_integer
                                : dtype == DType::boolean ? boolean
                                : is_floating(dtype)      ? floating
                                                          : integer;
  return {kind, element_bytes(dtype)};
}

std::ostream& operator<<(std::ostream& out, const NumberType& type) {
  if (type.kind == NumberType::Kind::boolean) return out << "bool";
  constexpr std::array kPrefixes{"f", "bf", "i", "u"};
  return out << (type.big_endian ? "big-endian " : "")
             << kPrefixes.at(static_cast<std::size_t>(type.kind)) << 8 * type.bytes;
}

std::int64_t StoredArray::bytes() const { return checked_bytes("the array", type.bytes, shape); }

bool StoredArray::is_contiguous() const {
  const StoredArray packed = contiguous_array(type, shape, offset);
  for (std::size_t d = 0; d < shape.size(); ++d) {
    if (shape[d] > 1 && strides[d] != packed.strides[d]) return bytes() == 0;
  }
  return true;
}

StoredArray contiguous_array(NumberType type, std::vector<std::int64_t> shape,
                             std::int64_t offset) {
  checked_bytes("the array", type.bytes, shape);
  std::vector<std::int64_t> strides(shape.size(), 1);
  for (std::size_t d = shape.size(); d > 1; --d)
    strides[d - 2] = strides[d - 1] * std::max<std::int64_t>(shape[d - 1], 1);
  return {type, std::move(shape), std::move(strides), offset};
}

}  // namespace koila
