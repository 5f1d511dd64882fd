#pragma once

// What convolutions and pooling share.

#include "compiler/ir/operator.h"
#include "compiler/ops/math.h"

namespace koila {

Attributes attributes_of(const Window& window);

/// Reads and checks the window of a node whose first operand is [N, C, spatial...].
Window window_of(const Signature& s);

/// A window along one dimension, in elements of the tensor that it moves over.
struct Reach {
  std::int64_t stride = 1;
  std::int64_t padding = 0;
  std::int64_t span = 1;  // of the dilated kernel

  /// Forward, a chunk of places reads the elements under them. Backward, a chunk of elements reads
  /// the places that touch it.
  [[nodiscard]] Halo halo(bool backward) const;
  /// Of a forward tile's first operand, the part under its places. That stands in for padding.
  [[nodiscard]] Expr under_places(const Tile& tile) const;
  /// Where the part under a tile's places starts, counting those of its halo if backward.
  [[nodiscard]] Size first(const Tile& tile, bool backward) const;
  /// A backward tile makes all the elements under its operand's places, and then keeps its own.
  [[nodiscard]] Size wide_length(const Tile& tile) const;
  [[nodiscard]] Expr owned(const Tile& tile, Expr wide) const;
};

/// Adds a window factor for the `count` places of a window over `input` elements along `dim`.
/// `places` are the tensors with an element for each place.
Factor& add_places(Factors& factors, int dim, const Size& input, const Size& count,
                   const Reach& reach, bool backward, DimFactors& moved_over,
                   const std::vector<DimFactors*>& places);

/// A node's attributes for a tile, which has no padding along its dimension.
Attributes unpadded(const Signature& s, const Tile& tile);

/// How many places the window takes along spatial dimension `d`.
Size window_count(const Window& window, std::size_t d, const Size& input, const Size& kernel,
                  bool ceil_mode = false);

}  // namespace koila
