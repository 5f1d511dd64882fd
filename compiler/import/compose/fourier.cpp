#include "compiler/import/compose/fourier.h"

#include <algorithm>
#include <bit>
#include <numbers>

#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::int64_t kLongestMatrix = 512;  // a transform up to this long is one product
constexpr std::int64_t kLargestRadix = 128;

template <class Change>
Complex each_part(const Complex& x, const Change& change) {
  return {change(x.real), x.imaginary ? std::optional(change(*x.imaginary)) : std::nullopt};
}

Complex conjugate(const Complex& x) {
  return {x.real, x.imaginary ? std::optional(-*x.imaginary) : std::nullopt};
}

/// `b` has both parts.
Complex multiply(const Complex& a, const Complex& b, Expr (*times)(Expr, Expr) = &operator*) {
  const Expr real = times(a.real, b.real);
  const Expr imaginary = times(a.real, *b.imaginary);
  if (!a.imaginary) return {real, imaginary};
  return {real - times(*a.imaginary, *b.imaginary), imaginary + times(*a.imaginary, b.real)};
}

Expr modulo(Expr x, const Size& period) {
  return pointwise("remainder", {x, scalar_like(x, period)});
}

/// exp(-2 pi i steps / period)
Complex rotation(Expr steps, const Size& period, DType dtype) {
  const Expr turns =
      cast(modulo(steps, period), DType::f64) / value_of(*steps.builder, period, DType::f64);
  const Expr angle = turns * (-2 * std::numbers::pi);
  // The highest frequency of a real signal is real, which the rounding of pi would spoil.
  const Expr sine =
      where(eq(turns, scalar_like(turns, 0.5)), scalar_like(turns, 0), pointwise("sin", {angle}));
  return {cast(pointwise("cos", {angle}), dtype), cast(sine, dtype)};
}

Expr multiplication_table(Builder& builder, const Size& rows, const Size& columns) {
  return unsqueeze(arange(builder, rows), 1) * arange(builder, columns);
}

/// [length, bins]
Complex fourier_matrix(Builder& builder, const Size& length, const Size& bins, DType dtype) {
  const Expr steps = modulo(multiplication_table(builder, length, bins), length);
  return each_part(rotation(arange(builder, length), length, dtype),
                   [&](Expr roots) { return take(roots, 0, steps); });
}

Complex by_matrix(const Complex& x, const Size& bins) {
  return multiply(x, fourier_matrix(*x.real.builder, x.real.size(-1), bins, x.real.dtype()),
                  matmul);
}

bool is_short(const Size& length) { return provably_at_most(length, kLongestMatrix); }

std::optional<std::int64_t> radix_of(const Size& length) {
  for (std::int64_t radix = kLargestRadix; radix > 1; --radix) {
    if (divide_exactly(length, radix)) return radix;
  }
  return {};
}

Complex by_factors(const Complex& x, bool is_padded);

/// Bluestein's: a convolution with a chirp, which may be padded to a length that has factors.
Complex by_chirp(const Complex& x) {
  Builder& builder = *x.real.builder;
  const Size length = x.real.size(-1);
  const auto likely = static_cast<std::uint64_t>(builder.hint(length));
  const auto unit =
      static_cast<std::int64_t>(std::max<std::uint64_t>(std::bit_ceil(likely / 32), 64));
  const Size padded = ceil_div(2 * length, unit) * unit;
  const auto chirp = [&](Expr place) {
    return rotation(place * place, 2 * length, x.real.dtype());
  };
  const Expr place = arange(builder, padded);
  const Complex kernel =
      conjugate(chirp(pointwise("minimum", {place, value_of(builder, padded) - place})));
  const Complex weights = chirp(arange(builder, length));
  const Complex signal =
      each_part(multiply(x, weights), [&](Expr part) { return pad(part, -1, 0, padded - length); });
  const Complex spectrum = multiply(by_factors(signal, true), by_factors(kernel, true));
  const Complex convolved =
      each_part(conjugate(by_factors(conjugate(spectrum), true)),
                [&](Expr part) { return narrow(part, -1, 0, length) / scalar_like(part, padded); });
  return multiply(convolved, weights);
}

/// Cooley and Tukey's. What is left of a length that `is_padded` is short, whatever its factors.
Complex by_factors(const Complex& x, bool is_padded) {
  const Size length = x.real.size(-1);
  const std::optional<std::int64_t> radix = radix_of(length);
  if (is_short(length) || (is_padded && !radix)) return by_matrix(x, length);
  if (!radix) {  // three transforms would round three times as much
    const Complex y = by_chirp(each_part(x, [](Expr part) { return cast(part, DType::f64); }));
    return each_part(y, [&](Expr part) { return cast(part, x.real.dtype()); });
  }
  const int last = x.real.rank() - 1;
  const Size rest = floor_div(length, *radix);
  const auto turned = [](Expr part) { return transpose(part, -1, -2); };
  const Complex columns = each_part(
      x, [&](Expr part) { return turned(regroup(part, last, last + 1, {*radix, rest})); });
  const Complex twiddles =
      rotation(multiplication_table(*x.real.builder, rest, *radix), length, x.real.dtype());
  const Complex rows = each_part(multiply(by_matrix(columns, *radix), twiddles), turned);
  return each_part(by_factors(rows, is_padded),
                   [&](Expr part) { return flatten(turned(part), last, last + 2); });
}

}  // namespace

Complex fourier(const Complex& x, const Size& bins) {
  const Size length = x.real.size(-1);
  if (!is_floating(x.real.dtype()) || !x.real.builder->assume_at_most(1, length))
    fail(x.real.type(), " has no Fourier transform");
  const Complex wide = each_part(x, widened);
  return each_part(is_short(length) ? by_matrix(wide, bins) : by_factors(wide, false),
                   [&](Expr part) { return cast(narrow(part, -1, 0, bins), x.real.dtype()); });
}

Complex inverse_fourier(const Complex& x) {
  const Size length = x.real.size(-1);
  return each_part(conjugate(fourier(conjugate(each_part(x, widened)), length)), [&](Expr part) {
    return cast(part / scalar_like(part, length), x.real.dtype());
  });
}

Expr short_time_fourier(const Complex& x, Expr window, std::int64_t hop, const Size& bins) {
  Builder& builder = *window.builder;
  const Size length = window.size(0);
  if (hop < 1 || !builder.assume_at_most(1, length) ||
      !builder.assume_at_most(length, x.real.size(1))) {
    fail(x.real.type(), " has no frames of ", length, " samples that are ", hop, " apart");
  }
  if (!x.imaginary && is_short(length)) {  // as a convolution, it can be tiled in time
    const DType wide = accumulator_type(window.dtype());
    const Complex matrix = fourier_matrix(builder, length, bins, wide);
    const Expr filters = flatten(stack({matrix.real, *matrix.imaginary}, 2), 1, 3);
    const Expr weight = unsqueeze(transpose(filters, 0, 1) * widened(window), 1);
    const Expr y = conv(unsqueeze(widened(x.real), 1), weight, {}, {{hop}, {0}, {1}}, 1);
    return cast(regroup(transpose(y, 1, 2), 2, 3, {bins, 2}), x.real.dtype());
  }
  const Expr starts = arange(builder, floor_div(x.real.size(1) - length, hop) + 1);
  const Expr places = unsqueeze(starts * value_of(builder, hop), 1) + arange(builder, length);
  const Complex y =
      fourier(each_part(x, [&](Expr part) { return take(part, 1, places) * window; }), bins);
  return stack({y.real, *y.imaginary}, -1);
}

}  // namespace koila
