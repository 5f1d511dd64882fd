#pragma once

// One thread's loops over some rows of a stencil, in float32 and channels-last.

#include <cstdint>

#include "runtime/kernels/cpu/stencil.h"

namespace koila::cpu {

/// Some rows of a stencil, and its source: `channels` floats at each `leading`.
struct StencilTile {
  const Stencil* stencil = nullptr;
  const float* source = nullptr;
  std::int64_t channels = 0;
  std::int64_t leading = 0;
  std::int64_t first = 0;
  std::int64_t rows = 0;
};

/// Copies `count` columns of the rows' patches, whose order is [tap][channel].
void gather_patches(const StencilTile& tile, std::int64_t column, std::int64_t count,
                    float* patches, std::int64_t leading);

// Where each channel is a group. The weight and its gradient are [tap][channel].

/// The bias may be null.
void depthwise_sums(const StencilTile& tile, const float* weight, const float* bias, float* target);
/// Adds to `sums`.
void depthwise_weight_grad(const StencilTile& tile, const float* target_grad, float* sums);

}  // namespace koila::cpu
