#pragma once

// Float32 attention on the CPU, a tile of scores at a time.

#include <array>
#include <optional>
#include <vector>

#include "runtime/kernels/attention/key_ranges.h"

namespace koila::attention {

/// Arrays are [batch, heads, group, length, width] with dense rows, and with a stride of 0 where
/// they are broadcast. None is empty.
struct Arrays {
  Array query;
  Array key;
  Array value;
  Array out;
  Array statistics;
  std::optional<Array> bias;
  std::optional<Array> gate;
  std::vector<Limit> limits;
  float scale = 1;
};

void forward_in_tiles(const Arrays& arrays, bool zero_masked);

/// Adds to the gradients of the query, the key, the value and the bias, where they are wanted.
void backward_in_tiles(const Arrays& arrays, const Array& out_gradient,
                       const std::array<std::optional<Array>, 4>& gradients);

}  // namespace koila::attention
