#pragma once

#include "compiler/ir/builder.h"
#include "compiler/ir/factors.h"

namespace koila {

/// True if the chunks of a part run past the end of a dimension of this size.
bool overruns(const Part& part, const Size& size);

/// Cuts one chunk out of tensors, in the body of a sweep. A chunk always has its full size, so that
/// no footprint depends on where it starts. Past a true border it holds arbitrary values, which
/// windows mask, and which reductions and stores leave out. `size` is the cut dimension's true one.
class Slicer {
 public:
  Slicer(int depth, std::int64_t grain)
      : start_(start_symbol(depth)), length_(length_symbol(depth)), grain_(grain) {}

  /// In elements of a part whose `outer` is 1.
  [[nodiscard]] Size start(const Part& part, const Halo& halo = {}) const;
  [[nodiscard]] Size length(const Part& part, const Halo& halo = {}) const;
  /// The same for what lies inside the true borders, with no halo.
  [[nodiscard]] Size owned_start(const Part& part, const Size& size) const;
  [[nodiscard]] Size owned_length(const Part& part, const Size& size) const;

  [[nodiscard]] Shape shape(Shape whole, const std::optional<Cut>& cut, const Halo& halo) const;

  /// A view to write the chunk to. Unless the cut is the major one, it has three dimensions in the
  /// place of the cut one, and `like_target` gives a chunk that shape.
  [[nodiscard]] Expr target(Expr whole, const Cut& cut) const;
  [[nodiscard]] Expr like_target(Expr chunk, const Cut& cut, const Size& size) const;

  [[nodiscard]] Expr read(Expr whole, const Cut& cut, const Halo& halo) const;
  /// A chunk with a smaller halo.
  [[nodiscard]] Expr trim(Expr chunk, const Cut& cut, const Halo& from, const Halo& to) const;
  /// What a chunk with no halo has inside the true borders.
  [[nodiscard]] Expr owned(Expr chunk, const Cut& cut, const Size& size) const;
  /// With `border` past the true borders.
  [[nodiscard]] Expr masked(Expr chunk, const Cut& cut, const Halo& halo, const Size& size,
                            double border) const;

 private:
  [[nodiscard]] Size elements(const Part& part, std::int64_t grains) const;

  Size start_;
  Size length_;
  std::int64_t grain_;
};

}  // namespace koila
