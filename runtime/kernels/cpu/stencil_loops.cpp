#include "runtime/kernels/cpu/stencil_loops.h"

#include <algorithm>

#include "runtime/kernels/cpu/vectorised.h"

namespace koila::cpu {
namespace {

constexpr std::int64_t kCopied = 16;  // floats at a time
constexpr float kPadding[kCopied] = {};

/// Without `Advances`, every element comes from kPadding.
template <bool Advances>
void copy_rows(float* to, std::int64_t to_step, const float* from, std::int64_t from_step,
               std::int64_t rows, std::int64_t width) {
  const std::int64_t whole = width / kCopied * kCopied;
  for (std::int64_t row = 0; whole > 0 && row < rows; ++row) {
    for (std::int64_t i = 0; i < whole; i += kCopied) {
      __builtin_memcpy(to + (row * to_step) + i, Advances ? from + (row * from_step) + i : kPadding,
                       sizeof(kPadding));
    }
  }
  for (std::int64_t i = whole; i < width; ++i) {
#pragma GCC novector
    for (std::int64_t row = 0; row < rows; ++row)
      to[(row * to_step) + i] = Advances ? from[(row * from_step) + i] : 0;
  }
}

void gather_loops(const StencilTile& tile, std::int64_t column, std::int64_t count, float* patches,
                  std::int64_t leading) {
  const Stencil& stencil = *tile.stencil;
  const std::int64_t channels = tile.channels;
  const std::int64_t step = stencil.axes[2].source.step * tile.leading;
  const std::int64_t first_tap = column / channels;
  const std::int64_t end_tap = pieces(column + count, channels);
  stencil.for_each_line(tile.first, tile.rows, [&](const Line& line) {
    stencil.for_each_tap(line, first_tap, end_tap, [&](std::int64_t tap, const Reach& reach) {
      const std::int64_t start = std::max(tap * channels, column);
      const std::int64_t width = std::min((tap + 1) * channels, column + count) - start;
      float* to = patches + ((line.row - tile.first) * leading) + (start - column);
      if (reach.begin > 0) copy_rows<false>(to, leading, nullptr, 0, reach.begin, width);
      if (reach.begin < reach.end) {
        copy_rows<true>(to + (reach.begin * leading), leading,
                        tile.source + (reach.source * tile.leading) + (start - (tap * channels)),
                        step, reach.end - reach.begin, width);
      }
      if (reach.end < line.count) {
        copy_rows<false>(to + (reach.end * leading), leading, nullptr, 0, line.count - reach.end,
                         width);
      }
    });
  });
}

/// Calls visit(tap, source, target position) for each product that is not of padding.
template <class Visitor>
void for_each_product(const StencilTile& tile, const Line& line, const Visitor& visit) {
  const StencilAxis& axis = tile.stencil->axes[2];
  tile.stencil->for_each_tap(line, 0, tile.stencil->taps(), [&](std::int64_t tap, Reach reach) {
    for (; reach.begin < reach.end; ++reach.begin, reach.source += axis.source.step) {
      visit(tap, tile.source + (reach.source * tile.leading),
            line.target + (reach.begin * axis.target.step));
    }
  });
}

void add_products(float* __restrict sums, const float* __restrict a, const float* __restrict b,
                  std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) sums[i] += a[i] * b[i];
}

void sum_loops(const StencilTile& tile, const float* weight, const float* bias, float* target) {
  const std::int64_t channels = tile.channels;
  tile.stencil->for_each_line(tile.first, tile.rows, [&](const Line& line) {
    float* start = target + (line.target * channels);
    const std::int64_t step = tile.stencil->axes[2].target.step * channels;
    bias == nullptr ? copy_rows<false>(start, step, nullptr, 0, line.count, channels)
                    : copy_rows<true>(start, step, bias, 0, line.count, channels);
    if (tile.stencil->taps() == 0) return;
    for_each_product(tile, line, [&](std::int64_t tap, const float* source, std::int64_t at) {
      add_products(target + (at * channels), source, weight + (tap * channels), channels);
    });
  });
}

void weight_grad_loops(const StencilTile& tile, const float* target_grad, float* sums) {
  const std::int64_t channels = tile.channels;
  tile.stencil->for_each_line(tile.first, tile.rows, [&](const Line& line) {
    for_each_product(tile, line, [&](std::int64_t tap, const float* source, std::int64_t at) {
      add_products(sums + (tap * channels), source, target_grad + (at * channels), channels);
    });
  });
}

}  // namespace

void gather_patches(const StencilTile& tile, std::int64_t column, std::int64_t count,
                    float* patches, std::int64_t leading) {
  vectorised<gather_loops>()(tile, column, count, patches, leading);
}

void depthwise_sums(const StencilTile& tile, const float* weight, const float* bias,
                    float* target) {
  vectorised<sum_loops>()(tile, weight, bias, target);
}

void depthwise_weight_grad(const StencilTile& tile, const float* target_grad, float* sums) {
  vectorised<weight_grad_loops>()(tile, target_grad, sums);
}

}  // namespace koila::cpu
