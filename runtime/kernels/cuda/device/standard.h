#pragma once

// The first text of every GPU program. NVRTC has no standard library, so this is the part of it
// that the shared headers use.

#define KOILA_GPU
/// Each opcode is a case of a large switch, which folds away only where it is inlined.
#define KOILA_SHARED __device__ __forceinline__
#ifndef KOILA_BY_VALUE
/// A kernel's argument. It is read where it lies, and not copied for each thread.
#define KOILA_BY_VALUE(Type) const __grid_constant__ Type
#endif

namespace std {

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;

class ostream;
class string_view;

template <class A, class B>
constexpr bool is_same_v = false;
template <class A>
constexpr bool is_same_v<A, A> = true;
template <class T, class... Choices>
constexpr bool is_any_v = (is_same_v<T, Choices> || ...);
template <class T>
constexpr bool is_floating_point_v = is_any_v<T, float, double>;
template <class T>
constexpr bool is_integral_v =
    is_any_v<T, bool, int8_t, int16_t, int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t>;

template <bool Condition, class Then, class Else>
struct conditional {
  using type = Then;
};
template <class Then, class Else>
struct conditional<false, Then, Else> {
  using type = Else;
};
template <bool Condition, class Then, class Else>
using conditional_t = typename conditional<Condition, Then, Else>::type;

template <class T, int Size>
struct array {
  KOILA_SHARED T& operator[](int64_t i) { return items[i]; }
  KOILA_SHARED const T& operator[](int64_t i) const { return items[i]; }
  T items[Size];
};

KOILA_SHARED void memcpy(void* to, const void* from, uint64_t bytes) { ::memcpy(to, from, bytes); }

template <class T>
struct numeric_limits {
  static_assert(is_floating_point_v<T>);
  static constexpr bool has_infinity = true;
  static constexpr T infinity() { return __builtin_bit_cast(float, 0x7f800000); }
  static constexpr T quiet_NaN() { return __builtin_bit_cast(float, 0x7fc00000); }
  static constexpr T min() { return sizeof(T) == 4 ? 0x1p-126 : 0x1p-1022; }
  static constexpr T max() { return sizeof(T) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023; }
};
template <>
struct numeric_limits<int64_t> {
  static constexpr bool has_infinity = false;
  static constexpr int64_t min() { return -max() - 1; }
  static constexpr int64_t max() { return 0x7fffffffffffffff; }
};

template <class T>
KOILA_SHARED bool isnan(T x) {
  return x != x;
}

#define KOILA_REAL_FUNCTION(name)          \
  template <class T, class... Rest>        \
  KOILA_SHARED T name(T x, Rest... rest) { \
    if constexpr (is_same_v<T, float>) {   \
      return ::name##f(x, rest...);        \
    } else {                               \
      return ::name(x, rest...);           \
    }                                      \
  }
// clang-format off
KOILA_REAL_FUNCTION(fabs) KOILA_REAL_FUNCTION(copysign) KOILA_REAL_FUNCTION(fmod)
KOILA_REAL_FUNCTION(floor) KOILA_REAL_FUNCTION(ceil) KOILA_REAL_FUNCTION(trunc)
KOILA_REAL_FUNCTION(nearbyint) KOILA_REAL_FUNCTION(sqrt) KOILA_REAL_FUNCTION(pow)
KOILA_REAL_FUNCTION(exp) KOILA_REAL_FUNCTION(expm1) KOILA_REAL_FUNCTION(log)
KOILA_REAL_FUNCTION(log1p) KOILA_REAL_FUNCTION(erf) KOILA_REAL_FUNCTION(erfc)
KOILA_REAL_FUNCTION(sin) KOILA_REAL_FUNCTION(cos) KOILA_REAL_FUNCTION(tan)
KOILA_REAL_FUNCTION(asin) KOILA_REAL_FUNCTION(acos) KOILA_REAL_FUNCTION(atan)
KOILA_REAL_FUNCTION(sinh) KOILA_REAL_FUNCTION(cosh) KOILA_REAL_FUNCTION(tanh)
KOILA_REAL_FUNCTION(asinh) KOILA_REAL_FUNCTION(acosh) KOILA_REAL_FUNCTION(atanh)
    // clang-format on

    namespace numbers {
  constexpr double ln2 = 0.693147180559945309417;
  constexpr double log2e = 1.442695040888963407360;
  constexpr double sqrt2 = 1.414213562373095048802;
  constexpr double inv_sqrtpi = 0.564189583547756286948;
  template <class T>
  constexpr T ln2_v = ln2;
  template <class T>
  constexpr T log2e_v = log2e;
  template <class T>
  constexpr T sqrt2_v = sqrt2;
  template <class T>
  constexpr T inv_sqrtpi_v = inv_sqrtpi;

}  // namespace numbers
}  // namespace std
