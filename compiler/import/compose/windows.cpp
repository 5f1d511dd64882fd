#include "compiler/import/compose/windows.h"

#include <algorithm>
#include <limits>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/compose/indexing.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::int64_t kMaxWindow = std::int64_t{1} << 30;

int dim_of(std::size_t spatial) { return static_cast<int>(spatial) + 2; }

bool all_ones(const Ints& values) { return std::ranges::count(values, 1) == std::ssize(values); }

/// The pooling kernels pad both ends alike, by half a kernel at most.
bool suits_kernel(const Geometry& geometry) {
  for (std::size_t i = 0; i < geometry.kernel.size(); ++i) {
    if (geometry.before[i] < 0 || 2 * geometry.before[i] > geometry.kernel[i]) return false;
  }
  return geometry.before == geometry.after && geometry.kernel.size() <= 3;
}

Size window_count(const Size& size, const Geometry& geometry, std::size_t i) {
  const Size room = size + geometry.before[i] + geometry.after[i] - geometry.span(i);
  if (!geometry.ceil_mode) return floor_div(room, geometry.stride[i]) + 1;
  // A window may not start in the padding at the end.
  return min(ceil_div(room, geometry.stride[i]) + 1,
             ceil_div(size + geometry.before[i], geometry.stride[i]));
}

Expr in_range(Expr place, const Size& from, const Size& to) {
  return pointwise("logical_and",
                   {le(scalar_like(place, from), place), lt(place, scalar_like(place, to))});
}

Expr sum_along(Expr x, int dim, const Geometry& geometry, std::size_t i, Divisor divisor) {
  Builder& builder = *x.builder;
  const Size size = x.size(dim);
  const Expr start =
      arange(builder, window_count(size, geometry, i)) * value_of(builder, geometry.stride[i]) -
      value_of(builder, geometry.before[i]);
  const Expr place = unsqueeze(start, 1) +
                     arange(builder, geometry.kernel[i]) * value_of(builder, geometry.dilation[i]);
  Expr weight = cast(in_range(place, 0, size), x.dtype());
  if (divisor == Divisor::elements) weight = weight / sum(weight, {1});
  if (divisor == Divisor::elements_and_padding) {
    const Expr counted = in_range(place, -geometry.before[i], size + geometry.after[i]);
    weight = weight / sum(cast(counted, x.dtype()), {1});
  }
  return resample(x, dim, clamp(place, value_of(builder, 0), value_of(builder, size - 1)), weight);
}

/// Adaptive pooling's windows along one dimension, as [windows, elements].
struct AdaptiveWindows {
  Expr index;  // a short window repeats its last element
  Expr is_own;
};

/// None where the windows are equal and do not overlap.
std::optional<AdaptiveWindows> adaptive_windows(Expr x, int dim, const Size& windows) {
  Builder& builder = *x.builder;
  const std::int64_t size = fixed(builder, x.size(dim));
  const std::int64_t count = fixed(builder, windows);
  if (count < 1) fail("pooling cannot give ", count, " elements");
  if (size % count == 0) return {};
  const Expr scaled = unsqueeze(arange(builder, count), 1) * value_of(builder, size);
  const Expr last = (scaled + value_of(builder, size - 1)) / value_of(builder, count);
  const Expr place = scaled / value_of(builder, count) + arange(builder, (size / count) + 2);
  return {{pointwise("minimum", {place, last}), le(place, last)}};
}

Expr in_equal_windows(Expr x, int dim, const Size& count) {
  return regroup(x, dim, dim + 1, {count, floor_div(x.size(dim), count)});
}

int first_pooled(Expr x, const Shape& sizes) {
  const int first = x.rank() - static_cast<int>(sizes.size());
  if (first < 1) fail(x.type(), " cannot be pooled to ", sizes);
  return first;
}

}  // namespace

void check_geometry(Expr x, const Geometry& geometry) {
  const auto check = [&](std::string_view what, const Ints& values, std::int64_t least) {
    const auto bad = [&](std::int64_t value) { return value < least || value > kMaxWindow; };
    if (x.rank() < 3 || std::ssize(values) != x.rank() - 2 || std::ranges::any_of(values, bad)) {
      fail("a ", what, " of ", as_sizes(values), " does not suit ", x.type());
    }
  };
  check("kernel", geometry.kernel, 1);
  check("stride", geometry.stride, 1);
  check("dilation", geometry.dilation, 1);
  check("padding", geometry.before, -kMaxWindow);
  check("padding", geometry.after, -kMaxWindow);
}

void pad_same(Expr x, Geometry& geometry, bool odd_after) {
  for (std::size_t i = 0; i < geometry.kernel.size(); ++i) {
    const Size size = x.size(dim_of(i));
    const Size reached = (ceil_div(size, geometry.stride[i]) - 1) * geometry.stride[i];
    const std::int64_t total =
        std::max<std::int64_t>(0, fixed(*x.builder, reached + geometry.span(i) - size));
    geometry.before[i] = odd_after ? total / 2 : total - (total / 2);
    geometry.after[i] = total - geometry.before[i];
  }
}

Ints kernel_of(Expr weight) {
  Ints kernel;
  for (int dim = 2; dim < weight.rank(); ++dim) {
    kernel.push_back(fixed(*weight.builder, weight.size(dim)));
  }
  return kernel;
}

Expr convolve(Expr x, Expr weight, std::optional<Expr> bias, const Geometry& geometry,
              std::int64_t groups) {
  Window window{geometry.stride, {}, geometry.dilation};
  for (std::size_t i = 0; i < geometry.kernel.size(); ++i) {
    const std::int64_t both =
        std::max<std::int64_t>(0, std::min(geometry.before[i], geometry.after[i]));
    window.padding.push_back(both);
    x = pad_border(x, dim_of(i), geometry.before[i] - both, geometry.after[i] - both,
                   Border::constant, 0);
  }
  return conv(x, weight, bias, window, groups);
}

Expr convolve_transposed(Expr x, Expr weight, std::optional<Expr> bias, const Geometry& geometry,
                         std::int64_t groups) {
  const std::size_t count = geometry.kernel.size();
  Ints extra(count);
  bool direct = true;
  for (std::size_t i = 0; i < count; ++i) {
    extra[i] = geometry.before[i] - geometry.after[i];
    direct = direct && geometry.before[i] >= 0 && extra[i] >= 0 && extra[i] < geometry.stride[i];
  }
  if (direct) {
    return conv_transpose(x, weight, bias, {geometry.stride, geometry.before, geometry.dilation},
                          groups, extra);
  }
  Expr y = conv_transpose(x, weight, {}, {geometry.stride, Ints(count), geometry.dilation}, groups,
                          Ints(count));
  for (std::size_t i = 0; i < count; ++i) {
    y = pad_border(y, dim_of(i), -geometry.before[i], -geometry.after[i], Border::constant, 0);
  }
  return bias ? y + along(*bias, 1, y.rank()) : y;
}

std::pair<Expr, Expr> pool_max(Expr x, const Geometry& geometry) {
  if (!is_floating(x.dtype())) {
    const auto [values, indices] = pool_max(cast(x, DType::f64), geometry);
    return {cast(values, x.dtype()), indices};
  }
  if (suits_kernel(geometry)) {
    return max_pool(x, geometry.kernel, {geometry.stride, geometry.before, geometry.dilation},
                    geometry.ceil_mode);
  }
  const Shape spatial = part_of(x.shape(), 2, x.rank());
  Expr places = reshape(arange(*x.builder, product(spatial)), spatial);
  for (std::size_t i = 0; i < spatial.size(); ++i) {
    const Size reached = (window_count(spatial[i], geometry, i) - 1) * geometry.stride[i];
    const Size after = geometry.ceil_mode
                           ? reached + geometry.span(i) - geometry.before[i] - spatial[i]
                           : Size(geometry.after[i]);
    x = pad_border(x, dim_of(i), geometry.before[i], after, Border::constant,
                   -std::numeric_limits<double>::infinity());
    places = pad_border(places, dim_of(i) - 2, geometry.before[i], after, Border::constant, 0);
  }
  const auto [values, indices] = max_pool(
      x, geometry.kernel, {geometry.stride, Ints(spatial.size()), geometry.dilation}, false);
  return {values, take(flatten(places, 0, places.rank()), 0, indices)};
}

Expr pool_sum(Expr x, const Geometry& geometry, Divisor divisor) {
  if (divisor != Divisor::one && suits_kernel(geometry) && all_ones(geometry.dilation)) {
    return avg_pool(x, geometry.kernel, {geometry.stride, geometry.before, geometry.dilation},
                    geometry.ceil_mode, divisor == Divisor::elements_and_padding);
  }
  for (std::size_t i = 0; i < geometry.kernel.size(); ++i) {
    x = sum_along(x, dim_of(i), geometry, i, divisor);
  }
  return x;
}

Expr sliding_sum(Expr x, int dim, std::int64_t before, std::int64_t after) {
  if (before < 0 || after < 0 || before > kMaxWindow || after > kMaxWindow) {
    fail("a window cannot reach ", before, " back and ", after, " ahead");
  }
  return sum_along(x, dim, {{before + 1 + after}, {1}, {1}, {before}, {after}}, 0, Divisor::one);
}

Expr pool_adaptive(Expr x, const Shape& sizes, bool largest) {
  if (largest) return pool_adaptive_max(x, sizes).first;
  const int first = first_pooled(x, sizes);
  if (product(sizes) == Size(1)) return mean(x, dims_between(first, x.rank()));
  for (int dim = x.rank() - 1; dim >= first; --dim) {
    const Size& size = sizes[dim - first];
    if (size == x.size(dim)) continue;
    if (const auto windows = adaptive_windows(x, dim, size)) {
      const Expr weight = cast(windows->is_own, x.dtype());
      x = resample(x, dim, windows->index, weight / sum(weight, {1}));
    } else {
      x = squeeze(mean(in_equal_windows(x, dim, size), {dim + 1}), dim + 1);
    }
  }
  return x;
}

std::pair<Expr, Expr> pool_adaptive_max(Expr x, const Shape& sizes) {
  const int first = first_pooled(x, sizes);
  const Shape pooled = part_of(x.shape(), first, x.rank());
  Expr places = broadcast_to(reshape(arange(*x.builder, product(pooled)), pooled), x.shape());
  // From the last dimension on, so that of equal maxima the first in memory gets the gradient.
  for (int dim = x.rank() - 1; dim >= first; --dim) {
    const Size& size = sizes[dim - first];
    if (size == x.size(dim)) continue;
    const auto windows = size == 1 ? std::nullopt : adaptive_windows(x, dim, size);
    const auto grouped = [&](Expr of) {
      return windows ? take(of, dim, windows->index) : in_equal_windows(of, dim, size);
    };
    const auto [best, position] = topk(grouped(x), dim + 1, 1, true);
    x = squeeze(best, dim + 1);
    places = squeeze(gather(grouped(places), dim + 1, position), dim + 1);
  }
  return {x, places};
}

}  // namespace koila
