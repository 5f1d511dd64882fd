#include "runtime/kernels/cpu/stencil.h"

#include <numeric>
#include <utility>

namespace koila::cpu {
namespace {

/// The window's last axis is the stencil's last, so that lines are long.
WindowAxis aligned_axis(const SlidingWindow& window, int dim) {
  const int own = dim - (3 - window.rank);
  return own < 0 ? WindowAxis{} : window.axes[own];
}

/// For the inputs phase, phase + stride, and so on. Taps go backwards, so that sources go forwards.
StencilAxis phase_of(const WindowAxis& axis, std::int64_t phase) {
  const auto distance = [&](std::int64_t tap) {
    return phase + axis.padding - (tap * axis.dilation);
  };
  std::int64_t last = axis.kernel - 1;
  while (last >= 0 && distance(last) % axis.stride != 0) --last;
  const std::int64_t common = std::gcd(axis.stride, axis.dilation);
  const std::int64_t period = axis.stride / common;
  return {.rows = pieces(axis.in - phase, axis.stride),
          .taps = last < 0 ? 0 : (last / period) + 1,
          .gap = axis.dilation / common,
          .source = {axis.out, distance(last) / axis.stride, 1},
          .target = {axis.in, phase, axis.stride},
          .kernel = {axis.kernel, last, -period}};
}

}  // namespace

std::vector<std::int64_t> Stencil::kernel_positions() const {
  std::vector<std::int64_t> positions(taps());
  for (std::int64_t tap = 0; tap < taps(); ++tap) {
    Point point{};
    split(tap, &StencilAxis::taps, point);
    for (int dim = 0; dim < 3; ++dim)
      positions[tap] = (positions[tap] * axes[dim].kernel.size) + axes[dim].kernel.at(point[dim]);
  }
  return positions;
}

Stencil forward_stencil(const SlidingWindow& window) {
  Stencil stencil{.batch = window.batch};
  for (int dim = 0; dim < 3; ++dim) {
    const WindowAxis axis = aligned_axis(window, dim);
    stencil.axes[dim] = {.rows = axis.out,
                         .taps = axis.kernel,
                         .gap = axis.dilation,
                         .source = {axis.in, -axis.padding, axis.stride},
                         .target = {axis.out},
                         .kernel = {axis.kernel}};
  }
  return stencil;
}

std::vector<Stencil> backward_stencils(const SlidingWindow& window) {
  std::vector<Stencil> stencils{{.batch = window.batch}};
  for (int dim = 0; dim < 3; ++dim) {
    const WindowAxis axis = aligned_axis(window, dim);
    for (Stencil stencil : std::exchange(stencils, {})) {
      for (std::int64_t phase = 0; phase < std::min(axis.stride, axis.in); ++phase) {
        stencil.axes[dim] = phase_of(axis, phase);
        stencils.push_back(stencil);
      }
    }
  }
  return stencils;
}

}  // namespace koila::cpu
