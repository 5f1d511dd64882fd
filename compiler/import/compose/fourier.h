#pragma once

// Fourier transforms as products of small real matrices, so that they split and train as any
// product does.

#include <cstdint>
#include <optional>

#include "compiler/import/compose/shapes.h"

namespace koila {

struct Complex {
  Expr real;
  std::optional<Expr> imaginary;  // none for 0
};

/// The first `bins` frequencies of the last dimension.
Complex fourier(const Complex& x, const Size& bins);
Complex inverse_fourier(const Complex& x);

/// The first `bins` frequencies of each frame of x, which is [N, samples], as [N, frames, bins, 2].
Expr short_time_fourier(const Complex& x, Expr window, std::int64_t hop, const Size& bins);

}  // namespace koila
