#include "runtime/kernels/window.h"

#include <algorithm>

namespace koila {
namespace {

/// Far above real use, and low enough that a window's arithmetic cannot overflow.
constexpr std::int64_t kMaxWindowOption = std::int64_t{1} << 20U;

bool is_valid(const WindowAxis& axis) {
  return std::min({axis.kernel, axis.stride, axis.dilation, axis.padding + 1}) >= 1 &&
         std::max({axis.kernel, axis.stride, axis.dilation, axis.padding}) <= kMaxWindowOption;
}

bool has_right_size(const WindowAxis& axis, bool may_overhang) {
  const std::int64_t room = axis.in + (2 * axis.padding) - (axis.dilation * (axis.kernel - 1)) - 1;
  const std::int64_t inside = room < 0 ? 0 : (room / axis.stride) + 1;
  return axis.out == inside ||
         (may_overhang && axis.out == inside + 1 && inside * axis.stride < axis.in + axis.padding);
}

}  // namespace

SlidingWindow window_between(std::string_view name, const Array& x, const Array& y,
                             const WindowOptions& options, bool may_overhang) {
  const std::size_t rank = options.kernel.size();
  require(rank >= 1 && rank <= 3 && options.stride.size() == rank &&
              options.padding.size() == rank && options.dilation.size() == rank,
          name, " needs a kernel, stride, padding and dilation for each of 1 to 3 dimensions");
  require(x.sizes.size() == rank + 2 && y.sizes.size() == rank + 2 && x.sizes[0] == y.sizes[0] &&
              x.dtype == y.dtype && is_floating(x.dtype),
          name, " cannot turn ", x, " into ", y);
  require(is_channels_last(x) && is_channels_last(y), name, " needs channels-last tensors");
  SlidingWindow window{.rank = static_cast<int>(rank), .batch = x.sizes[0]};
  for (std::size_t dim = 0; dim < rank; ++dim) {
    const WindowAxis axis{.in = x.sizes[dim + 2],
                          .out = y.sizes[dim + 2],
                          .kernel = options.kernel[dim],
                          .stride = options.stride[dim],
                          .padding = options.padding[dim],
                          .dilation = options.dilation[dim]};
    require(is_valid(axis), name, "'s kernel, stride, padding or dilation is out of range");
    require(has_right_size(axis, may_overhang), name, "'s window does not turn ", x, " into ", y);
    window.axes[dim] = axis;
    window.in *= axis.in;
    window.out *= axis.out;
    window.taps *= axis.kernel;
  }
  return window;
}

bool is_pointwise(const SlidingWindow& window) {
  return std::ranges::all_of(window.axes, [](const WindowAxis& axis) {
    return axis.kernel == 1 && axis.padding == 0 && axis.in == axis.out;
  });
}

}  // namespace koila
