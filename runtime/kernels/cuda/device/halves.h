#pragma once

// LibTorch's 16-bit types, without LibTorch's headers or CUDA's. Both round to the nearest even.

#include "runtime/kernels/float_math.h"

namespace c10 {

struct Half {
  Half() = default;
#ifdef __CUDA_ARCH__
  KOILA_SHARED explicit Half(float value) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  }
  KOILA_SHARED explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
#else
  explicit Half(float value) : bits(__builtin_bit_cast(std::uint16_t, _Float16(value))) {}
  explicit operator float() const { return __builtin_bit_cast(_Float16, bits); }
#endif
  std::uint16_t bits;
};

/// By bits, since sm_75 has no instructions for it.
struct BFloat16 {
  BFloat16() = default;
  KOILA_SHARED explicit BFloat16(float value) {
    const auto wide = koila::float_math::same_bits<std::uint32_t>(value);
    bits = std::isnan(value) ? 0x7fc0U : (wide + 0x7fffU + ((wide >> 16U) & 1U)) >> 16U;
  }
  KOILA_SHARED explicit operator float() const {
    return koila::float_math::same_bits<float>(std::uint32_t{bits} << 16U);
  }
  std::uint16_t bits;
};

}  // namespace c10
