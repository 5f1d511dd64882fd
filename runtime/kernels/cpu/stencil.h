#pragma once

// Which positions of a source each position of a target sums. A convolution is one stencil. Its
// input's gradient is one for each phase of the stride, since a phase's positions share their taps.

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "runtime/kernels/cpu/pieces.h"
#include "runtime/kernels/window.h"

namespace koila::cpu {

/// The coordinates first, first + step, and so on, on an axis of this size.
struct Progression {
  std::int64_t size = 1;
  std::int64_t first = 0;
  std::int64_t step = 1;

  [[nodiscard]] std::int64_t at(std::int64_t i) const { return first + (i * step); }
};

/// For each tap, row i adds source.at(i) + tap * gap, times kernel.at(tap), to target.at(i).
struct StencilAxis {
  std::int64_t rows = 1;
  std::int64_t taps = 1;
  std::int64_t gap = 1;
  Progression source;
  Progression target;
  Progression kernel;
};

/// Rows that are next to each other on the last axis. Positions are flat, over the whole batch.
struct Line {
  std::int64_t row = 0;
  std::int64_t count = 0;
  std::int64_t sample = 0;
  Point start{};
  std::int64_t target = 0;
};

/// For one tap, the rows [begin, end) of a line read from `source` on. The others read padding.
struct Reach {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::int64_t source = 0;
};

struct Stencil {
  std::int64_t batch = 0;
  std::array<StencilAxis, 3> axes;

  [[nodiscard]] std::int64_t rows() const {
    return batch * axes[0].rows * axes[1].rows * axes[2].rows;
  }
  [[nodiscard]] std::int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  /// Where each tap lies in the weight's kernel.
  [[nodiscard]] std::vector<std::int64_t> kernel_positions() const;

  template <class Visitor>
  void for_each_line(std::int64_t first, std::int64_t count, const Visitor& visit) const {
    for (Line line{.row = first}; line.row < first + count; line.row += line.count) {
      line.target = line.sample = split(line.row, &StencilAxis::rows, line.start);
      for (int dim = 0; dim < 3; ++dim)
        line.target = (line.target * axes[dim].target.size) + axes[dim].target.at(line.start[dim]);
      line.count = std::min(axes[2].rows - line.start[2], first + count - line.row);
      visit(line);
    }
  }

  /// Calls visit(tap, reach) for the taps [first, end).
  template <class Visitor>
  void for_each_tap(const Line& line, std::int64_t first, std::int64_t end,
                    const Visitor& visit) const {
    Point point{};
    split(first, &StencilAxis::taps, point);
    for (std::int64_t tap = first; tap < end; ++tap) {
      visit(tap, reach_of(line, point));
      for (int dim = 2; dim >= 0 && ++point[dim] == axes[dim].taps; --dim) point[dim] = 0;
    }
  }

 private:
  /// Into coordinates. Returns what is left over for the batch.
  std::int64_t split(std::int64_t flat, std::int64_t StencilAxis::* size, Point& point) const {
    for (int dim = 2; dim >= 0; flat /= axes[dim--].*size) point[dim] = flat % axes[dim].*size;
    return flat;
  }

  [[nodiscard]] Reach reach_of(const Line& line, const Point& tap) const {
    std::int64_t position = line.sample;
    std::int64_t at = 0;
    for (int dim = 0; dim < 3; ++dim) {
      at = axes[dim].source.at(line.start[dim]) + (tap[dim] * axes[dim].gap);
      if (dim < 2 && (at < 0 || at >= axes[dim].source.size)) return {};
      position = (position * axes[dim].source.size) + at;
    }
    const Progression& source = axes[2].source;
    const auto rows_before = [&](std::int64_t edge) {
      if (edge <= at) return std::int64_t{0};
      if (edge > at + ((line.count - 1) * source.step)) return line.count;
      return pieces(edge - at, source.step);
    };
    const std::int64_t begin = rows_before(0);
    return {begin, rows_before(source.size), position + (begin * source.step)};
  }
};

/// From the input to the output.
Stencil forward_stencil(const SlidingWindow& window);
/// From the output to the input. Each of its positions is in one of these, which may have no taps.
std::vector<Stencil> backward_stencils(const SlidingWindow& window);

}  // namespace koila::cpu
