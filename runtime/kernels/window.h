#pragma once

// The geometry that convolution and pooling share.

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "runtime/kernels/array.h"
#include "runtime/kernels/float_math.h"

namespace koila {

struct WindowAxis {
  std::int64_t in = 1;
  std::int64_t out = 1;
  std::int64_t kernel = 1;
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t dilation = 1;
};

/// Positions and taps are flat indices over three axes. Axes from `rank` on have size 1.
struct SlidingWindow {
  int rank = 0;
  std::int64_t batch = 0;
  std::array<WindowAxis, 3> axes;
  std::int64_t in = 1;  // positions in a sample
  std::int64_t out = 1;
  std::int64_t taps = 1;
};

#ifndef KOILA_GPU
struct WindowOptions {
  std::span<const std::int64_t> kernel;
  std::span<const std::int64_t> stride;
  std::span<const std::int64_t> padding;
  std::span<const std::int64_t> dilation;
};

/// Checks that x and y are channels-last and of one floating type, and that the window turns the
/// one's spatial sizes into the other's. With `may_overhang`, those may be rounded up.
SlidingWindow window_between(std::string_view name, const Array& x, const Array& y,
                             const WindowOptions& options, bool may_overhang);

/// True if each output position reads the same position of the input, and no other.
bool is_pointwise(const SlidingWindow& window);
#endif

using Point = std::array<std::int64_t, 3>;

/// A position within a sample, as coordinates on axes of this size.
KOILA_SHARED Point point_at(const SlidingWindow& window, std::int64_t WindowAxis::* size,
                            std::int64_t position) {
  const std::int64_t line = position / (window.axes[2].*size);
  const std::int64_t plane = line / (window.axes[1].*size);
  return {plane, line - (plane * (window.axes[1].*size)),
          position - (line * (window.axes[2].*size))};
}

/// Calls visit(tap, position) for the taps for which `reach` gives a coordinate on each axis.
template <class Reach, class Visitor>
KOILA_SHARED void for_each_tap(const SlidingWindow& window, std::int64_t WindowAxis::* size,
                               const Reach& reach, const Visitor& visit) {
  const auto& axes = window.axes;
  for (std::int64_t i = 0; i < axes[0].kernel; ++i) {
    const std::int64_t plane = reach(0, i);
    for (std::int64_t j = 0; plane >= 0 && j < axes[1].kernel; ++j) {
      const std::int64_t line = reach(1, j);
      for (std::int64_t k = 0; line >= 0 && k < axes[2].kernel; ++k) {
        if (const std::int64_t column = reach(2, k); column >= 0) {
          visit((((i * axes[1].kernel) + j) * axes[2].kernel) + k,
                (((plane * (axes[1].*size)) + line) * (axes[2].*size)) + column);
        }
      }
    }
  }
}

/// Calls visit(tap, input position) for what an output position reads, padding aside.
template <class Visitor>
KOILA_SHARED void for_each_input(const SlidingWindow& window, std::int64_t output,
                                 const Visitor& visit) {
  const Point point = point_at(window, &WindowAxis::out, output);
  const auto reach = [&](int dim, std::int64_t tap) {
    const WindowAxis& axis = window.axes[dim];
    const std::int64_t at = (point[dim] * axis.stride) - axis.padding + (tap * axis.dilation);
    return at < axis.in ? at : -1;
  };
  for_each_tap(window, &WindowAxis::in, reach, visit);
}

/// Calls visit(tap, output position) for the outputs that read an input position.
template <class Visitor>
KOILA_SHARED void for_each_output(const SlidingWindow& window, std::int64_t input,
                                  const Visitor& visit) {
  const Point point = point_at(window, &WindowAxis::in, input);
  const auto reach = [&](int dim, std::int64_t tap) {
    const WindowAxis& axis = window.axes[dim];
    const std::int64_t start = point[dim] + axis.padding - (tap * axis.dilation);
    const std::int64_t at = axis.stride == 1 ? start : start / axis.stride;
    return at * axis.stride == start && at < axis.out ? at : -1;
  };
  for_each_tap(window, &WindowAxis::out, reach, visit);
}

}  // namespace koila
