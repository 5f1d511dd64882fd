#include "compiler/import/compose/resize.h"

#include <cmath>

#include "compiler/import/compose/formulas.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

using Coordinates = Resizing::Coordinates;
using Rounding = Resizing::Rounding;

/// Where each of `size` new elements lies among `old_size` old ones, as f64.
Expr source_positions(Builder& builder, const Size& old_size, const Size& size,
                      std::optional<double> scale, Coordinates coordinates) {
  const Expr position = cast(arange(builder, size), DType::f64);
  const Expr from = value_of(builder, old_size, DType::f64);
  const Expr to = value_of(builder, size, DType::f64);
  const Expr exact = scale ? from * *scale : to;
  // Dividing last keeps a position exact where it is a whole number.
  const auto shrink = [&](Expr x) { return scale ? x / *scale : x * from / to; };
  const auto unless_single = [&](Expr x) {
    return where(lt(scalar_like(to, 1), to), x, scalar_like(x, 0));
  };
  switch (coordinates) {
    case Coordinates::asymmetric:
      return shrink(position);
    case Coordinates::tf_half_pixel_for_nn:
      return shrink(position + 0.5);
    case Coordinates::align_corners:
      return unless_single(position * (from - 1.0) / (exact - 1.0));
    case Coordinates::pytorch_half_pixel:
      return unless_single(shrink(position + 0.5) - 0.5);
    case Coordinates::half_pixel_symmetric:
      return shrink(position + 0.5) - 0.5 + from * 0.5 * (1.0 - to / exact);
    case Coordinates::half_pixel:
      break;
  }
  return shrink(position + 0.5) - 0.5;
}

/// For the two kinds of coordinates that PyTorch has for nearest elements.
Expr rounded_positions(Builder& builder, const Size& old_size, const Size& size,
                       std::optional<double> scale, Coordinates coordinates) {
  const Expr step =
      scale ? full(builder, {}, DType::f32, 1 / *scale)
            : value_of(builder, old_size, DType::f32) / value_of(builder, size, DType::f32);
  const Expr position = cast(arange(builder, size), DType::f32);
  return (coordinates == Coordinates::asymmetric ? position : position + 0.5) * step;
}

Expr nearest(Expr position, Rounding rounding) {
  if (rounding == Rounding::round_prefer_floor) return pointwise("ceil", {position - 0.5});
  if (rounding == Rounding::round_prefer_ceil) return pointwise("floor", {position + 0.5});
  return pointwise(rounding == Rounding::floor ? "floor" : "ceil", {position});
}

Expr filter(Expr distance, const Resizing& how) {
  if (how.mode == Resizing::Mode::linear) return pointwise("relu", {1.0 - distance});
  const double a = how.cubic_a;
  const Expr near = (distance * (a + 2) - (a + 3)) * distance * distance + 1.0;
  const Expr far = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * a;
  return where(le(distance, scalar_like(distance, 1)), near,
               where(lt(distance, scalar_like(distance, 2)), far, scalar_like(distance, 0)));
}

/// Where the sizes are close to a ratio of small numbers, each run of new elements lies less than
/// one old element from its run of old ones in every kind of coordinates, but for the drift that
/// the remainder causes. `taps` is how far the filter reaches from there.
std::optional<Nearby> nearby_for(const Size& old_size, const Size& size,
                                 std::optional<double> scale, std::int64_t taps) {
  constexpr std::int64_t kLongestRun = 8;
  std::optional<Nearby> best;
  for (std::int64_t stride = 1; stride <= kLongestRun; ++stride) {
    for (std::int64_t spread = 1; spread <= kLongestRun / stride; ++spread) {
      const auto remainder = (old_size * spread - size * stride).constant();
      const double ratio = static_cast<double>(spread) / static_cast<double>(stride);
      if (!remainder || std::abs(*remainder) > std::max(stride, spread) ||
          scale.value_or(ratio) != ratio) {
        continue;
      }
      const std::int64_t reach = taps + (*remainder == 0 ? 0 : stride + 1);
      if (!best || reach < best->reach) best = {stride, spread, reach};
    }
  }
  return best;
}

}  // namespace

Size scaled_size(Builder& builder, const Size& size, double scale) {
  if (!(scale > 0 && scale < 1e9)) fail("an image cannot be scaled by ", scale);
  constexpr std::int64_t kDenominator = 1024;
  if (const double numerator = scale * kDenominator; numerator == std::floor(numerator)) {
    const auto whole = static_cast<std::int64_t>(numerator);
    const Size common = gcd(Size(whole), Size(kDenominator));
    return floor_div(size * floor_div(whole, common), floor_div(kDenominator, common));
  }
  // A float that is a hair above 1/n divides by n, until the hair amounts to an element.
  if (const double n = std::round(1 / scale);
      !size.constant() && n > 1 && n < 1e9 && scale * n > 1) {
    const auto divisor = static_cast<std::int64_t>(n);
    const auto longest = static_cast<std::int64_t>(std::min(0.5 * n / (scale * n - 1), 1e18));
    const std::optional<Size> quotient = divide_exactly(size, divisor);
    if (quotient && scale * n < 1 + 1e-6 && builder.assume_at_most(size, longest)) return *quotient;
  }
  const double scaled = static_cast<double>(fixed(builder, size)) * scale;
  if (scaled > 1e18) fail("a size of ", size, " cannot be scaled by ", scale);
  return static_cast<std::int64_t>(scaled);
}

Expr resize(Expr x, int dim, const Size& size, std::optional<double> scale, const Resizing& how) {
  Builder& builder = *x.builder;
  const Size old_size = x.size(dim);
  if (size == old_size && scale.value_or(1) == 1) return x;
  const Expr position = (how.in_float32 ? rounded_positions : source_positions)(
      builder, old_size, size, scale, how.coordinates);
  const auto inside = [&](Expr place) {
    return clamp(place, scalar_like(place, 0), scalar_like(place, old_size - 1));
  };
  if (how.mode == Resizing::Mode::nearest) {
    return take(x, dim, cast(inside(nearest(position, how.rounding)), DType::i64),
                nearby_for(old_size, size, scale, 1));
  }
  if (!is_floating(x.dtype())) fail(x.type(), " can only be resized to its nearest elements");

  double stretch = 1;  // antialiasing widens the filter by the factor that the image shrinks by
  if (how.antialias) {
    stretch = std::max(1.0, scale ? 1 / *scale
                                  : static_cast<double>(fixed(builder, old_size)) /
                                        static_cast<double>(fixed(builder, size)));
  }
  const double reach = std::ceil((how.mode == Resizing::Mode::linear ? 1 : 2) * stretch);
  if (!(reach < 1e9)) fail("an image cannot shrink by a factor of ", stretch);
  const Expr centre = unsqueeze(position, 1);
  const Expr offset = cast(arange(builder, 2 * static_cast<std::int64_t>(reach)), DType::f64);
  const Expr place = pointwise("floor", {centre}) + (offset - (reach - 1));
  Expr weight = filter(abs(place - centre) / stretch, how);
  if (how.exclude_outside) weight = where(eq(place, inside(place)), weight, scalar_like(weight, 0));
  if (how.exclude_outside || how.antialias) weight = weight / sum(weight, {1});
  // A tap of no weight reads the nearest element, or a NaN beyond the filter's reach would spread.
  const Expr read = where(eq(weight, scalar_like(weight, 0)),
                          nearest(centre, Rounding::round_prefer_ceil), place);
  return resample(x, dim, cast(inside(read), DType::i64), cast(weight, x.dtype()),
                  nearby_for(old_size, size, scale, static_cast<std::int64_t>(reach)));
}

}  // namespace koila
