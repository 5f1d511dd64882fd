#include <limits>

#include "runtime/kernels/kernels.h"
#include "runtime/kernels/map.h"

namespace koila {
namespace {

Sliding pooling_between(std::string_view name, const Array& x, const Array& y,
                        const WindowOptions& options) {
  const SlidingWindow window = window_between(name, x, y, options, /*may_overhang=*/true);
  require(x.sizes[1] == y.sizes[1], name, " cannot turn ", x, " into ", y);
  for (const WindowAxis& axis : window.axes) {
    require(2 * axis.padding <= (axis.dilation * (axis.kernel - 1)) + 1, name,
            "'s padding is more than half of its window");
  }
  return {.window = window,
          .channels = x.sizes[1],
          .dtype = x.dtype,
          .source = x.data,
          .target = y.data};
}

template <class Kernel>
void launch(const Backend& backend, const Kernel& kernel, std::int64_t positions) {
  if (kernel.window.batch * positions * kernel.channels > 0) {
    backend.launch(kernel, {.outer = kernel.window.batch,
                            .along = positions,
                            .inner = kernel.channels,
                            .cost = kernel.window.taps});
  }
}

/// A channels-last array as [sample, position, channel].
Array by_position(const Array& array) {
  return contiguous_array(
      array.data, array.dtype,
      {array.sizes[0], element_count(std::span(array.sizes).subspan(2)), array.sizes[1]});
}

void check_indices(std::string_view name, const Array& indices, const Array& y) {
  require(indices.dtype == DType::i32 && indices.sizes == y.sizes && is_channels_last(indices),
          name, " needs channels-last i32 indices like ", y, ", not ", indices);
}

}  // namespace

void max_pool(const Backend& backend, const Array& out, const Array& indices, const Array& x,
              const WindowOptions& options) {
  const MaxPool kernel{pooling_between("max_pool", x, out, options),
                       static_cast<std::int32_t*>(indices.data)};
  check_indices("max_pool", indices, out);
  require(kernel.window.in <= std::numeric_limits<std::int32_t>::max(), "max_pool: a sample of ", x,
          " has more than 2^31 positions");
  launch(backend, kernel, kernel.window.out);
}

void max_pool_grad(const Backend& backend, const Array& dx, const Array& dy, const Array& indices) {
  require(is_channels_last(dx) && is_channels_last(dy) && dx.sizes[0] == dy.sizes[0] &&
              dx.sizes[1] == dy.sizes[1],
          "max_pool_grad needs channels-last tensors that agree, not ", dx, " and ", dy);
  check_indices("max_pool_grad", indices, dy);
  fill(backend, dx, 0);
  scatter_add(backend, by_position(dx), 1, by_position(indices), by_position(dy));
}

void avg_pool(const Backend& backend, const Array& x, const Array& y, WindowOptions options,
              bool count_padding, bool gradient) {
  const DimVector ones(options.kernel.size(), 1);
  options.dilation = ones;
  AveragePool kernel{pooling_between("avg_pool", x, y, options), count_padding, gradient};
  if (gradient) {
    kernel.source = y.data;
    kernel.target = x.data;
  }
  launch(backend, kernel, gradient ? kernel.window.in : kernel.window.out);
}

}  // namespace koila
