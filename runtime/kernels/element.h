#pragma once

// The C++ type of each DType, and conversions between them.

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstdint>
#include <type_traits>

#include "runtime/kernels/arithmetic.h"
#include "runtime/shape/dtype.h"

namespace koila {

/// Any byte but 0 is true. Reading such a byte as a bool would be undefined.
enum class Boolean : std::uint8_t {};

template <class T>
constexpr bool kIsHalf = std::is_same_v<T, c10::Half> || std::is_same_v<T, c10::BFloat16>;

/// The type that arithmetic on T is done in.
template <class T>
using Wide = std::conditional_t<kIsHalf<T>, float, T>;

template <class To, class From>
KOILA_SHARED To convert_to(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (std::is_same_v<From, Boolean>) {
    return convert_to<To>(static_cast<int>(value != Boolean{}));
  } else if constexpr (kIsHalf<From>) {
    return convert_to<To>(static_cast<float>(value));
  } else if constexpr (std::is_same_v<To, Boolean>) {
    return static_cast<Boolean>(static_cast<std::uint8_t>(value != 0));
  } else if constexpr (kIsHalf<To>) {
    return To(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    return static_cast<To>(to_integer(value));
  } else {
    return static_cast<To>(value);  // NOLINT(bugprone-signed-char-misuse): i8 is a number
  }
}

/// Each of these calls `visit` with a zero of the type that `dtype` names.
template <class Visitor>
auto visit_floating(DType dtype, const Visitor& visit) {
  switch (dtype) {
    case DType::f64:
      return visit(double{});
    case DType::f16:
      return visit(c10::Half{});
    case DType::bf16:
      return visit(c10::BFloat16{});
    default:
      return visit(float{});
  }
}

template <class Visitor>
auto visit_dtype(DType dtype, const Visitor& visit) {
  switch (dtype) {
    case DType::i64:
      return visit(std::int64_t{});
    case DType::i32:
      return visit(std::int32_t{});
    case DType::i16:
      return visit(std::int16_t{});
    case DType::i8:
      return visit(std::int8_t{});
    case DType::u8:
      return visit(std::uint8_t{});
    case DType::boolean:
      return visit(Boolean{});
    default:
      return visit_floating(dtype, visit);
  }
}

template <class Visitor>
auto visit_compute(DType dtype, const Visitor& visit) {
  if (dtype == DType::i64) {
    return visit(std::int64_t{});
  }
  return dtype == DType::f64 ? visit(double{}) : visit(float{});
}

}  // namespace koila
