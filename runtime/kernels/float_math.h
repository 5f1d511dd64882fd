#pragma once

// Elementary functions for the CPU and CUDA alike. The float forms have no calls and no branches
// that a compiler cannot turn into selects, so loops over them vectorise. They are good to a few
// units in the last place. The polynomials are minimax fits on the ranges that they serve.

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>

/// Marks a function that NVRTC compiles too. A GPU's program has its own definition, and of the
/// standard library only what runtime/kernels/cuda/device/standard.h has.
#ifndef KOILA_SHARED
#define KOILA_SHARED inline
#endif

namespace koila::float_math {

template <class To, class From>
KOILA_SHARED To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

/// The coefficients start with the constant term.
template <class... Rest>
KOILA_SHARED float polynomial([[maybe_unused]] float x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return first + (x * polynomial(x, rest...));
  }
}

/// For |x| <= ln(2) / 2.
KOILA_SHARED float small_expm1(float x) {
  return x +
         (x * x *
          polynomial(x, 0.499999982F, 0.166665435F, 0.0416672004F, 0.00836654301F, 0.00138825299F));
}

KOILA_SHARED float exp(float x) {
  constexpr float kRounder = 12582912.0F;  // adding 1.5 * 2^23 leaves an integer in the low bits
  constexpr float kLn2High = 0.693145751953125F;  // few bits, so that its multiples are exact
  constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
  // Masked scores come here in bulk, and some processors are very slow to underflow.
  const bool vanishes = x < -104.0F;
  const float bounded = x > 89.0F ? 89.0F : x;
  const float y = vanishes ? 0.0F : bounded;
  const float shifted = (y * std::numbers::log2e_v<float>)+kRounder;
  const float n = shifted - kRounder;
  const float mantissa = 1.0F + small_expm1((y - (n * kLn2High)) - (n * kLn2Low));
  // 2^n comes in two factors, because it is out of range where the result is only nearly so.
  const std::uint32_t exponents =
      same_bits<std::uint32_t>(shifted) - same_bits<std::uint32_t>(kRounder) + 254U;
  const std::uint32_t half = exponents >> 1U;
  const float result =
      mantissa * same_bits<float>(half << 23U) * same_bits<float>((exponents - half) << 23U);
  return vanishes ? 0.0F : result;
}

KOILA_SHARED float expm1(float x) {
  const float small = small_expm1(x);
  const float large = exp(x) - 1.0F;
  return std::fabs(x) < 0.3466F ? small : large;
}

KOILA_SHARED float log(float x) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  constexpr std::uint32_t kRootOfHalf = 0x3f3504f3;
  const bool subnormal = x < std::numeric_limits<float>::min();
  const auto bits = same_bits<std::uint32_t>(subnormal ? x * 8388608.0F : x);
  // x = m * 2^n, with m between the roots of 1/2 and 2, and log(m) = 2 atanh(s).
  const std::uint32_t above = bits - kRootOfHalf;
  const auto m = same_bits<float>((above & 0x7fffffU) + kRootOfHalf);
  const float n = static_cast<float>(same_bits<std::int32_t>(above & 0xff800000U)) / 8388608.0F;
  const float s = (m - 1.0F) / (m + 1.0F);
  const float regular = ((subnormal ? n - 23.0F : n) * std::numbers::ln2_v<float>)+(
      s * polynomial(s * s, 2.0F, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9));
  const float not_positive = x == 0 ? -kInfinity : std::numeric_limits<float>::quiet_NaN();
  const float positive = x == kInfinity ? x : regular;
  return x > 0 ? positive : not_positive;
}

KOILA_SHARED float log1p(float x) {
  const float sum = 1.0F + x;
  const float kept = sum - 1.0F;  // the part of x that survived rounding
  const float corrected = log(sum) * (kept == x ? 1.0F : x / kept);
  return kept == 0 ? x : corrected;
}

KOILA_SHARED float tanh(float x) {
  const float size = std::fabs(x);
  const float e = expm1(2.0F * (size > 10.0F ? 10.0F : size));
  return std::copysign(e / (e + 2.0F), x);
}

/// erfc(z) * exp(z * z), for z >= 0.
KOILA_SHARED float scaled_erfc(float z) {
  const float t = 1.0F / (1.0F + (0.4F * z));
  return t * polynomial(t, 0.22505104F, 0.235479971F, 0.143391295F, 0.401145601F, -0.365219593F,
                        0.678982574F, -0.393028448F, 0.0741975486F);
}

KOILA_SHARED float erf(float x) {
  const float size = std::fabs(x);
  const float small = x * polynomial(x * x, 1.12837917F, -0.376126188F, 0.112833765F, -0.026834622F,
                                     0.00511433968F, -0.000674946623F);
  const float large = std::copysign(1.0F - (scaled_erfc(size) * exp(-x * x)), x);
  return size < 0.75F ? small : large;
}

/// The standard normal distribution function. `bell` is exp(-x * x / 2).
KOILA_SHARED float normal_cdf(float x, float bell) {
  const float tail = 0.5F * bell * scaled_erfc(std::fabs(x) * (std::numbers::sqrt2_v<float> / 2));
  return x < 0 ? tail : 1.0F - tail;
}

KOILA_SHARED double exp(double x) { return std::exp(x); }
KOILA_SHARED double expm1(double x) { return std::expm1(x); }
KOILA_SHARED double log(double x) { return std::log(x); }
KOILA_SHARED double log1p(double x) { return std::log1p(x); }
KOILA_SHARED double tanh(double x) { return std::tanh(x); }
KOILA_SHARED double erf(double x) { return std::erf(x); }
KOILA_SHARED double normal_cdf(double x, double /*bell*/) {
  return 0.5 * std::erfc(-x / std::numbers::sqrt2);
}

template <class T>
KOILA_SHARED T sigmoid(T x) {
  return T{1} / (T{1} + exp(-x));
}

template <class T>
KOILA_SHARED T gelu(T x) {
  return x * normal_cdf(x, exp(T{-0.5} * x * x));
}

template <class T>
KOILA_SHARED T gelu_slope(T x) {
  constexpr T kPeak = std::numbers::inv_sqrtpi_v<T> / std::numbers::sqrt2_v<T>;
  const T bell = exp(T{-0.5} * x * x);
  return normal_cdf(x, bell) + (x * bell * kPeak);
}

/// GELU's tanh approximation is x * sigmoid(x * (linear + cubic * x * x)).
constexpr double kGeluLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715 * kGeluLinear;

template <class T>
KOILA_SHARED T gelu_tanh_gate(T x) {
  return sigmoid(x * (static_cast<T>(kGeluLinear) + (static_cast<T>(kGeluCubic) * x * x)));
}

template <class T>
KOILA_SHARED T gelu_tanh_slope(T x) {
  const T gate = gelu_tanh_gate(x);
  const T inner_slope = static_cast<T>(kGeluLinear) + (static_cast<T>(3 * kGeluCubic) * x * x);
  return gate + (x * gate * (T{1} - gate) * inner_slope);
}

}  // namespace koila::float_math
