#pragma once

// Slices, indices and borders with NumPy's meaning. An index may have any integer type, and a
// negative one counts from the end.

#include <cstdint>
#include <vector>

#include "compiler/import/compose/shapes.h"

namespace koila {

/// Files say "to the end" with the largest integer, on which arithmetic would overflow.
constexpr std::int64_t kEndless = std::int64_t{1} << 62;

/// x[start:end:step] along `dim`. Bounds are clamped, under a guard where that has no proof.
Expr slice(Expr x, int dim, const Size& start, const Size& end, std::int64_t step = 1);
/// x[position] along `dim`, which is dropped.
Expr select(Expr x, int dim, const Size& position);
Expr flip(Expr x, int dim);
Expr roll(Expr x, int dim, const Size& shift);

/// As i64, with `size` added where it is negative.
Expr wrap_index(Expr index, const Size& size);
/// x[..., indices[0], indices[1], ...], from dimension `first` on. The indices broadcast.
Expr take_many(Expr x, int first, const std::vector<Expr>& indices);
/// `gather`, for an index that may be smaller than x in the other dimensions.
Expr gather_elements(Expr x, int dim, Expr index);

/// In the order of ONNX's reductions. `write_once` promises that no place is named twice.
enum class Scattering : std::uint8_t { write, add, multiply, maximum, minimum, write_once };

/// Writes or merges `source` where `gather_elements` would read. Of several writes to one place
/// the last wins, and as in PyTorch, each of them gets that place's gradient.
Expr scatter_elements(Expr x, int dim, Expr index, Expr source, Scattering how = Scattering::write);
/// The same, where `take_many` would read.
Expr put_many(Expr x, int first, const std::vector<Expr>& indices, Expr source,
              Scattering how = Scattering::write);

enum class Border : std::uint8_t { constant, reflect, edge, wrap };

/// A negative amount crops. `value` is for a constant border.
Expr pad_border(Expr x, int dim, Size before, Size after, Border border, double value);
/// Drops the end of `dim`, or adds zeros there.
Expr crop_or_pad(Expr x, int dim, const Size& length);
/// Keeps the upper or lower triangle of the last two dimensions.
Expr triangle(Expr x, const Size& diagonal, bool upper);
/// The elements whose position in `second` is that in `first` plus `offset`. They take the place of
/// `first`, which must come before `second`, and `second` is dropped.
Expr diagonal(Expr x, int first, int second, std::int64_t offset = 0);

}  // namespace koila
