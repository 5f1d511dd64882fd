#include "compiler/import/compose/formulas.h"

#include <cmath>
#include <limits>
#include <numbers>

#include "compiler/ops/custom_gradient.h"
#include "compiler/ops/layers.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Expr is_positive(Expr x) { return lt(scalar_like(x, 0), x); }

Expr both(Expr a, Expr b) { return pointwise("logical_and", {a, b}); }

Expr wide_norm(Expr x, const Dims& dims, double p) {
  if (p == 1) return sum(abs(x), dims);
  if (p == 2) return root(sum(x * x, dims));
  if (p == 0) return sum(cast(cast(x, DType::boolean), x.dtype()), dims);
  if (std::isinf(p)) {
    return product(x.shape()) == 0 ? sum(x, dims) : extreme_or_nan(abs(x), dims, p > 0);
  }
  // Zeros have no gradient, though for p < 1 their power has an infinite slope.
  const Expr zero = scalar_like(x, 0);
  const Expr size = abs(x);
  const Expr total = sum(power(where(eq(size, zero), zero, size), p), dims);
  const Expr y = power(total, 1 / p);
  return with_slopes(y, {{total, where(eq(y, zero), zero, power(y, 1 - p) / p)}});
}

Size range_length(Builder& builder, const Scalar& start, const Scalar& end, const Scalar& step) {
  const auto number = [&](const Scalar& scalar) {
    const Size* size = std::get_if<Size>(&scalar);
    return size != nullptr ? static_cast<double>(fixed(builder, *size)) : std::get<double>(scalar);
  };
  const double stride = number(step);
  if (stride == 0) fail("a range cannot step by 0");
  if (start.index() == 0 && end.index() == 0 && step.index() == 0) {
    const Size sign = stride > 0 ? 1 : -1;
    const Size span = sign * (std::get<Size>(end) - std::get<Size>(start));
    return builder.assume_at_most(0, span) ? ceil_div(span, sign * std::get<Size>(step)) : 0;
  }
  const double length = std::ceil((number(end) - number(start)) / stride);
  if (!(length < 1e18)) fail("a range cannot have ", length, " elements");
  return static_cast<std::int64_t>(std::max(length, 0.0));
}

/// 1.0 is the size 1, so that a range of floats up to a symbolic size stays symbolic.
Scalar prefer_size(const Scalar& scalar) {
  const double* number = std::get_if<double>(&scalar);
  if (number == nullptr || std::abs(*number) > 1e15 || *number != std::floor(*number))
    return scalar;
  return Size(static_cast<std::int64_t>(*number));
}

}  // namespace

Expr abs(Expr x) { return pointwise("abs", {x}); }

Expr root(Expr x) {
  const Expr is_zero = eq(x, scalar_like(x, 0));
  return where(is_zero, scalar_like(x, 0), sqrt(where(is_zero, scalar_like(x, 1), x)));
}

Expr power(Expr x, double exponent) {
  return exponent == 1 ? x : pointwise("pow", {x, scalar_like(x, exponent)});
}

Expr clamp(Expr x, std::optional<Expr> low, std::optional<Expr> high) {
  Expr y = x;
  if (low) y = pointwise("maximum", {y, *low});
  if (high) y = pointwise("minimum", {y, *high});
  if (!is_floating(x.dtype()) || (!low && !high)) return y;
  const Expr zero = scalar_like(x, 0);
  if (!high) return with_gradient_of(y, where(le(*low, x), x, where(lt(x, *low), *low, zero)));
  if (!low) return with_gradient_of(y, where(le(x, *high), x, where(lt(*high, x), *high, zero)));
  const Expr is_high = pointwise("logical_or", {lt(*high, x), lt(*high, *low)});
  const Expr bound = where(both(lt(x, *low), lt(*low, *high)), *low, where(is_high, *high, zero));
  return with_gradient_of(y, where(both(le(*low, x), le(x, *high)), x, bound));
}

Expr clamp(Expr x, double low, double high) {
  return clamp(x, scalar_like(x, low), scalar_like(x, high));
}

Expr range(Builder& builder, const Scalar& start, const Scalar& end, const Scalar& step,
           DType dtype) {
  const Scalar first = prefer_size(start);
  const Scalar stride = prefer_size(step);
  Expr values = arange(builder, range_length(builder, first, prefer_size(end), stride));
  if (first.index() != 0 || stride.index() != 0) values = cast(values, DType::f64);
  if (stride != Scalar(Size(1))) values = values * scalar_like(values, stride);
  if (first != Scalar(Size(0))) values = values + scalar_like(values, first);
  return cast(values, dtype);
}

Expr gaussian(Builder& builder, const Shape& shape) {
  const Expr radius = sqrt(log(1.0 - uniform(builder, shape)) * -2.0);
  return radius * pointwise("cos", {uniform(builder, shape) * (2 * std::numbers::pi)});
}

Expr uniform(Builder& builder, const Shape& shape, DType dtype) {
  const Expr draw = uniform(builder, shape);
  if (dtype == accumulator_type(dtype)) return cast(draw, dtype);
  const double steps = dtype == DType::f16 ? 2048 : 256;
  return cast(pointwise("floor", {draw * steps}) / steps, dtype);
}

Expr leaky_relu(Expr x, Expr slope) { return where(is_positive(x), x, x * slope); }

Expr elu(Expr x, double alpha, double input_scale) {
  // The side that is not taken must stay finite, or its gradient of 0 becomes NaN.
  const Expr negative = where(is_positive(x), scalar_like(x, 0), x);
  return where(is_positive(x), x, pointwise("expm1", {negative * input_scale}) * alpha);
}

Expr softplus(Expr x) {
  const Expr positive = is_positive(x);
  return where(positive, x, scalar_like(x, 0)) + pointwise("log1p", {exp(where(positive, -x, x))});
}

Expr hard_sigmoid(Expr x, double alpha, double beta) {
  // In this form the corners are exact: -3 / 6 + 0.5 is not 0 if 1 / 6 is rounded.
  const Expr zero = scalar_like(x, 0);
  const Expr one = scalar_like(x, 1);
  const Expr line = alpha == 0 ? x * 0.0 + beta : (x + beta / alpha) / (1 / alpha);
  return with_gradient_of(clamp(line, zero, one),
                          where(both(lt(zero, line), lt(line, one)), line, zero));
}

Expr log_sum_exp(Expr x, const Dims& dims) {
  const Expr wide = widened(x);
  const Expr top = detach(extreme(wide, dims, true));
  const double largest = wide.dtype() == DType::f64 ? std::numeric_limits<double>::max()
                                                    : std::numeric_limits<float>::max();
  const Expr above = pointwise("maximum", {top, scalar_like(top, -largest)});
  const Expr shift = pointwise("minimum", {above, scalar_like(top, largest)});
  return cast(log(sum(exp(wide - shift), dims)) + shift, x.dtype());
}

Expr norm(Expr x, const Dims& dims, double p) {
  return cast(wide_norm(widened(x), dims, p), x.dtype());
}

Expr product(Expr x, const Dims& dims) {
  const DType dtype = x.dtype();
  x = widened(x);
  for (const int dim : dims) {
    std::int64_t count = fixed(*x.builder, x.size(dim));
    if (count == 0) x = sum(x, {dim}) + 1.0;
    while (count > 1) {
      const std::int64_t half = count / 2;
      const Expr pairs = narrow(x, dim, 0, half) * narrow(x, dim, half, half);
      x = count % 2 == 0 ? pairs : cat({pairs, narrow(x, dim, count - 1, 1)}, dim);
      count -= half;
    }
  }
  return cast(x, dtype);
}

Expr extreme(Expr x, const Dims& dims, bool largest) {
  if (x.dtype() == DType::boolean) {
    return cast(extreme(cast(x, DType::u8), dims, largest), DType::boolean);
  }
  Shape shape = x.shape();
  for (const int dim : dims) shape[wrap_dim(dim, x.rank())] = 1;
  if (is_floating(x.dtype()) && product(x.shape()) == Size(0)) {
    return full(*x.builder, shape, x.dtype(), largest ? -kInfinity : kInfinity);
  }
  return largest ? amax(x, dims) : amin(x, dims);
}

std::pair<Expr, Expr> first_extreme(Expr x, int dim, bool largest) {
  // topk takes a NaN for the largest number.
  const bool negated = !largest && is_floating(x.dtype());
  const Expr keys = x.dtype() == DType::boolean ? cast(x, DType::u8) : negated ? -x : x;
  const auto [best, index] = topk(keys, dim, 1, largest || negated);
  return {negated ? -best : cast(best, x.dtype()), index};
}

Expr cumulative_product(Expr x, int dim) {
  const DType dtype = x.dtype();
  x = widened(x);
  const std::int64_t count = fixed(*x.builder, x.size(dim));
  for (std::int64_t reach = 1; reach < count; reach += std::min(reach, count - reach)) {
    x = x * pad(narrow(x, dim, 0, count - reach), dim, reach, 0, 1);
  }
  return cast(x, dtype);
}

Expr group_norm(Expr x, const Size& groups, std::optional<Expr> weight, std::optional<Expr> bias,
                double epsilon) {
  if (x.builder->hint(groups) < 1) fail("there cannot be ", groups, " groups");
  const bool alone = groups == x.size(1);
  const Expr grouped = alone ? x : regroup(x, 1, 2, {groups, floor_div(x.size(1), groups)});
  const auto per_channel = [&](std::optional<Expr> vector) -> std::optional<Expr> {
    if (!vector) return {};
    Shape shape = part_of(grouped.shape(), 1, alone ? 2 : 3);
    shape.resize(grouped.rank() - 1, 1);
    return reshape(cast(*vector, accumulator_type(x.dtype())), shape);
  };
  return reshape(normalize(grouped, dims_between(2, grouped.rank()), per_channel(weight),
                           per_channel(bias), epsilon),
                 x.shape());
}

Expr rms_norm(Expr x, const Dims& dims, double epsilon, std::optional<Expr> weight) {
  const Expr wide = x.dtype() == DType::f64 ? x : cast(x, DType::f32);
  const Expr y = wide * rsqrt(mean(wide * wide, dims) + epsilon);
  return cast(weight ? y * cast(*weight, y.dtype()) : y, x.dtype());
}

}  // namespace koila
