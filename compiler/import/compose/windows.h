#pragma once

// Convolution and pooling with the geometry that files allow: the two ends may be padded
// differently, and by any amount. Where math.h's Window can say it, it is one node.

#include <optional>
#include <utility>

#include "compiler/import/compose/shapes.h"

namespace koila {

/// One entry for each spatial dimension.
struct Geometry {
  Ints kernel;
  Ints stride;
  Ints dilation;
  Ints before;
  Ints after;
  bool ceil_mode = false;

  /// How far the kernel reaches.
  [[nodiscard]] std::int64_t span(std::size_t i) const {
    return ((kernel[i] - 1) * dilation[i]) + 1;
  }
};

/// Throws Error unless the geometry suits x, which is [N, C, spatial...].
void check_geometry(Expr x, const Geometry& geometry);
/// Pads so that each size becomes ceil(size / stride). An odd element goes after, or else before.
void pad_same(Expr x, Geometry& geometry, bool odd_after);
/// A weight's spatial sizes.
Ints kernel_of(Expr weight);

Expr convolve(Expr x, Expr weight, std::optional<Expr> bias, const Geometry& geometry,
              std::int64_t groups);
/// Padding is cropped from the full result, and negative padding extends it.
Expr convolve_transposed(Expr x, Expr weight, std::optional<Expr> bias, const Geometry& geometry,
                         std::int64_t groups);
/// Values, and indices into each channel's flattened spatial dimensions.
std::pair<Expr, Expr> pool_max(Expr x, const Geometry& geometry);

enum class Divisor : std::uint8_t { one, elements, elements_and_padding };

/// Sums over each window, divided.
Expr pool_sum(Expr x, const Geometry& geometry, Divisor divisor);
/// Sums of `before + 1 + after` neighbours along one dimension.
Expr sliding_sum(Expr x, int dim, std::int64_t before, std::int64_t after);
/// PyTorch's adaptive pooling of the last dimensions to these sizes.
Expr pool_adaptive(Expr x, const Shape& sizes, bool largest);
/// The largest, with their indices into the flattened dimensions that are pooled.
std::pair<Expr, Expr> pool_adaptive_max(Expr x, const Shape& sizes);

}  // namespace koila
