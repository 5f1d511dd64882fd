#pragma once

#include <cstdint>
#include <ostream>
#include <string_view>

namespace koila {

enum class DType : std::uint8_t { f32, f64, f16, bf16, i64, i32, i16, i8, u8, boolean };

std::int64_t element_bytes(DType dtype);
bool is_floating(DType dtype);

/// What sums of this type are kept in: float32 for the 16-bit types.
constexpr DType accumulator_type(DType dtype) {
  return dtype == DType::f16 || dtype == DType::bf16 ? DType::f32 : dtype;
}

/// "f32", "i64", "bool" and so on.
std::string_view name_of(DType dtype);
DType parse_dtype(std::string_view name);
std::ostream& operator<<(std::ostream& out, DType dtype);

}  // namespace koila
