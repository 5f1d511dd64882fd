#pragma once

// What each opcode means, for one element of type float, double or std::int64_t. The CPU kernels,
// the CUDA kernels and constant folding all compute with these functions.

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "runtime/kernels/float_math.h"
#include "runtime/plan/pointwise.h"

namespace koila {

constexpr int kOpcodeCount = static_cast<int>(Opcode::where) + 1;

constexpr int operand_count(Opcode opcode) {
  if (opcode == Opcode::where) {
    return 3;
  }
  return opcode < Opcode::add ? 1 : 2;
}

/// True if integer operands with b == 0 are an error. The arithmetic here gives 0 for them.
constexpr bool divides(Opcode opcode) {
  return opcode == Opcode::div || opcode == Opcode::fmod || opcode == Opcode::remainder;
}

/// Rounds towards zero. Unlike a cast it is defined everywhere: it saturates, and NaN gives 0.
template <class T>
KOILA_SHARED std::int64_t to_integer(T x) {
  constexpr auto kLimit = static_cast<T>(0x1p63);
  if (x >= kLimit) {
    return std::numeric_limits<std::int64_t>::max();
  }
  if (x <= -kLimit) {
    return std::numeric_limits<std::int64_t>::min();
  }
  return std::isnan(x) ? 0 : static_cast<std::int64_t>(x);
}

template <class T>
KOILA_SHARED bool is_nan(T x) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::isnan(x);
  } else {
    return false;
  }
}

namespace arithmetic {

template <class T>
KOILA_SHARED T truth(bool condition) {
  return condition ? T{1} : T{0};
}

/// Overflow wraps around, as it does in ATen.
KOILA_SHARED std::int64_t integer_power(std::int64_t base, std::int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) {
    return 0;
  }
  std::uint64_t result = 1;
  auto square = static_cast<std::uint64_t>(base);
  for (auto bits = static_cast<std::uint64_t>(exponent); bits != 0; bits >>= 1U) {
    result *= (bits & 1U) != 0 ? square : 1;
    square *= square;
  }
  return static_cast<std::int64_t>(result);
}

template <class T>
KOILA_SHARED T with_sign_of_divisor(T rest, T divisor) {
  return rest != 0 && (rest < 0) != (divisor < 0) ? rest + divisor : rest;
}

/// The opcodes that only compare and select, and so read the same for every type.
template <class T>
KOILA_SHARED T ordered(Opcode opcode, T a, T b, T c) {
  switch (opcode) {
    case Opcode::sign:
      return truth<T>(a > 0) - truth<T>(a < 0);
    case Opcode::relu:
      return a < 0 ? T{0} : a;
    case Opcode::logical_not:
      return truth<T>(a == 0);
    case Opcode::isnan:
      return truth<T>(is_nan(a));
    case Opcode::maximum:
      return a > b || is_nan(a) ? a : b;
    case Opcode::minimum:
      return a < b || is_nan(a) ? a : b;
    case Opcode::eq:
      return truth<T>(a == b);
    case Opcode::ne:
      return truth<T>(a != b);
    case Opcode::lt:
      return truth<T>(a < b);
    case Opcode::le:
      return truth<T>(a <= b);
    case Opcode::logical_and:
      return truth<T>(a != 0 && b != 0);
    case Opcode::logical_or:
      return truth<T>(a != 0 || b != 0);
    case Opcode::logical_xor:
      return truth<T>((a != 0) != (b != 0));
    case Opcode::relu_backward:
      return b <= 0 ? T{0} : a;
    default:
      return a != 0 ? b : c;
  }
}

KOILA_SHARED std::int64_t bitwise(Opcode opcode, std::int64_t a, std::int64_t b) {
  const auto x = static_cast<std::uint64_t>(a);
  const auto y = static_cast<std::uint64_t>(b);
  if (opcode == Opcode::bitwise_and) {
    return static_cast<std::int64_t>(x & y);
  }
  return static_cast<std::int64_t>(opcode == Opcode::bitwise_or ? x | y : x ^ y);
}

template <class T>
KOILA_SHARED T real(Opcode opcode, T a, T b, T c) {
  switch (opcode) {
    case Opcode::neg:
      return -a;
    case Opcode::abs:
      return std::fabs(a);
    case Opcode::floor:
      return std::floor(a);
    case Opcode::ceil:
      return std::ceil(a);
    case Opcode::round:
      return std::nearbyint(a);
    case Opcode::trunc:
      return std::trunc(a);
    case Opcode::reciprocal:
      return T{1} / a;
    case Opcode::sqrt:
      return std::sqrt(a);
    case Opcode::rsqrt:
      return T{1} / std::sqrt(a);
    case Opcode::exp:
      return float_math::exp(a);
    case Opcode::expm1:
      return float_math::expm1(a);
    case Opcode::log:
      return float_math::log(a);
    case Opcode::log1p:
      return float_math::log1p(a);
    case Opcode::sin:
      return std::sin(a);
    case Opcode::cos:
      return std::cos(a);
    case Opcode::tan:
      return std::tan(a);
    case Opcode::asin:
      return std::asin(a);
    case Opcode::acos:
      return std::acos(a);
    case Opcode::atan:
      return std::atan(a);
    case Opcode::sinh:
      return std::sinh(a);
    case Opcode::cosh:
      return std::cosh(a);
    case Opcode::tanh:
      return float_math::tanh(a);
    case Opcode::asinh:
      return std::asinh(a);
    case Opcode::acosh:
      return std::acosh(a);
    case Opcode::atanh:
      return std::atanh(a);
    case Opcode::erf:
      return float_math::erf(a);
    case Opcode::sigmoid:
      return float_math::sigmoid(a);
    case Opcode::gelu:
      return float_math::gelu(a);
    case Opcode::gelu_tanh:
      return a * float_math::gelu_tanh_gate(a);
    case Opcode::isinf:
      return truth<T>(std::fabs(a) == std::numeric_limits<T>::infinity());
    case Opcode::add:
      return a + b;
    case Opcode::sub:
      return a - b;
    case Opcode::mul:
      return a * b;
    case Opcode::div:
      return a / b;
    case Opcode::pow:
      return std::pow(a, b);
    case Opcode::fmod:
      return std::fmod(a, b);
    case Opcode::remainder:
      return with_sign_of_divisor(std::fmod(a, b), b);
    case Opcode::bitwise_and:
    case Opcode::bitwise_or:
    case Opcode::bitwise_xor:
      return static_cast<T>(bitwise(opcode, to_integer(a), to_integer(b)));
    case Opcode::gelu_backward:
      return a * float_math::gelu_slope(b);
    case Opcode::gelu_tanh_backward:
      return a * float_math::gelu_tanh_slope(b);
    default:
      return ordered(opcode, a, b, c);
  }
}

KOILA_SHARED std::int64_t integer(Opcode opcode, std::int64_t a, std::int64_t b, std::int64_t c) {
  // Unsigned arithmetic wraps around where signed arithmetic is undefined.
  const auto x = static_cast<std::uint64_t>(a);
  const auto y = static_cast<std::uint64_t>(b);
  const auto negated = static_cast<std::int64_t>(0 - x);
  switch (opcode) {
    case Opcode::neg:
      return negated;
    case Opcode::abs:
      return a < 0 ? negated : a;
    case Opcode::floor:
    case Opcode::ceil:
    case Opcode::round:
    case Opcode::trunc:
      return a;
    case Opcode::isinf:
      return 0;
    case Opcode::add:
      return static_cast<std::int64_t>(x + y);
    case Opcode::sub:
      return static_cast<std::int64_t>(x - y);
    case Opcode::mul:
      return static_cast<std::int64_t>(x * y);
    case Opcode::div:
      if (b == -1) {
        return negated;
      }
      return b == 0 ? 0 : a / b;
    case Opcode::pow:
      return integer_power(a, b);
    case Opcode::fmod:
      return b == 0 || b == -1 ? 0 : a % b;
    case Opcode::remainder:
      return b == 0 || b == -1 ? 0 : with_sign_of_divisor(a % b, b);
    case Opcode::bitwise_and:
    case Opcode::bitwise_or:
    case Opcode::bitwise_xor:
      return bitwise(opcode, a, b);
    default:
      return ordered(opcode, a, b, c);
  }
}

}  // namespace arithmetic

/// False for functions such as exp, whose results are not integers.
constexpr bool takes_integers(Opcode opcode) {
  const bool real_function =
      opcode >= Opcode::reciprocal && opcode <= Opcode::gelu_tanh && opcode != Opcode::relu;
  return !real_function && opcode != Opcode::gelu_backward && opcode != Opcode::gelu_tanh_backward;
}

/// Operands that the opcode does not have are ignored. For integers, takes_integers must hold.
template <class T>
KOILA_SHARED T compute(Opcode opcode, T a, T b = 0, T c = 0) {
  if constexpr (std::is_floating_point_v<T>) {
    return arithmetic::real(opcode, a, b, c);
  } else {
    return arithmetic::integer(opcode, a, b, c);
  }
}

}  // namespace koila
