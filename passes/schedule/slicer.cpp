#include "passes/schedule/slicer.h"

#include "compiler/ops/math.h"
#include "passes/schedule/halos.h"

namespace koila {
namespace {

/// With the cut dimension written as its three parts, of which the middle one is `extent` long.
Expr unfolded(Expr x, const Cut& cut, const Size& extent) {
  Shape shape = x.shape();
  shape[cut.dim] = cut.part.inner;
  shape.insert(shape.begin() + cut.dim, {cut.part.outer, extent});
  return reshape(x, shape);
}

/// [start, start + length) of the cut's middle part, as a view.
Expr part_of(Expr x, const Cut& cut, const Size& extent, const Size& start, const Size& length) {
  if (cut.part.outer == 1)
    return narrow(x, cut.dim, start * cut.part.inner, length * cut.part.inner);
  return narrow(unfolded(x, cut, extent), cut.dim + 1, start, length);
}

/// A cut in steps that are `pieces` times as short, and one of the old steps in the new ones.
std::pair<Cut, Part> refined(Cut cut, const Size& pieces) {
  cut.part.extent = cut.part.extent * pieces;
  cut.part.inner = divide_exactly(cut.part.inner, pieces).value();
  return {cut, {.inner = pieces}};
}

/// [start, start + length) along `dim`, with the nearest row in the place of one past a border.
Expr clamped_rows(Expr whole, int dim, const Size& start, const Size& length) {
  // Only the rows near the chunk are named, since all that a call names of a spilled value counts.
  const Size rows = min(length, whole.size(dim));
  const Size first = min(max(start, 0), whole.size(dim) - rows);
  const Expr steps = arange(*whole.builder, length);
  return take(narrow(whole, dim, first, rows), dim,
              clamp_index(steps + scalar_like(steps, start - first), rows));
}

}  // namespace

bool overruns(const Part& part, const Size& size) {
  return part.ragged && part.extent * part.inner != size;
}

Size Slicer::elements(const Part& part, std::int64_t grains) const {
  return divide_exactly(part.inner * grains, grain_).value();
}

Size Slicer::start(const Part& part, const Halo& halo) const {
  return start_ * part.inner - elements(part, halo.before);
}

Size Slicer::length(const Part& part, const Halo& halo) const {
  return length_ * part.inner + elements(part, halo.before + halo.after);
}

Size Slicer::owned_start(const Part& part, const Size& size) const {
  return overruns(part, size) ? min(start(part), size) : start(part);
}

Size Slicer::owned_length(const Part& part, const Size& size) const {
  return overruns(part, size) ? min(length(part), max(size - start(part), 0)) : length(part);
}

Shape Slicer::shape(Shape whole, const std::optional<Cut>& cut, const Halo& halo) const {
  if (cut) whole[cut->dim] = cut->part.outer * length(cut->part, halo);
  return whole;
}

Expr Slicer::target(Expr whole, const Cut& cut) const {
  if (cut.part.outer != 1) return part_of(whole, cut, cut.part.extent, start_, length_);
  const Size size = whole.size(cut.dim);
  return narrow(whole, cut.dim, owned_start(cut.part, size), owned_length(cut.part, size));
}

Expr Slicer::like_target(Expr chunk, const Cut& cut, const Size& size) const {
  return cut.part.outer == 1 ? owned(chunk, cut, size) : unfolded(chunk, cut, length_);
}

Expr Slicer::read(Expr whole, const Cut& cut, const Halo& halo) const {
  if (overruns(cut.part, whole.size(cut.dim)))
    return clamped_rows(whole, cut.dim, start(cut.part, halo), length(cut.part, halo));
  const Shape wanted = shape(whole.shape(), cut, halo);
  if (halo == Halo{}) return reshape(target(whole, cut), wanted);
  const auto [fine, step] = refined(cut, pieces_of(cut.part, grain_));
  return reshape(clamped_rows(unfolded(whole, fine, fine.part.extent), cut.dim + 1,
                              start(step, halo), length(step, halo)),
                 wanted);
}

Expr Slicer::trim(Expr chunk, const Cut& cut, const Halo& from, const Halo& to) const {
  if (from == to) return chunk;
  const auto [fine, step] = refined(cut, pieces_of(cut.part, grain_));
  return reshape(part_of(chunk, fine, length(step, from), elements(step, from.before - to.before),
                         length(step, to)),
                 shape(chunk.shape(), cut, to));
}

Expr Slicer::owned(Expr chunk, const Cut& cut, const Size& size) const {
  return overruns(cut.part, size) ? narrow(chunk, cut.dim, 0, owned_length(cut.part, size)) : chunk;
}

Expr Slicer::masked(Expr chunk, const Cut& cut, const Halo& halo, const Size& size,
                    double border) const {
  if (cut.part.outer != 1) {
    Shape apart = chunk.shape();
    apart[cut.dim] = length(cut.part, halo);
    apart.insert(apart.begin() + cut.dim, cut.part.outer);
    const Cut major{cut.dim + 1, {1, cut.part.extent, cut.part.inner}};
    const Size rows = cut.part.extent * cut.part.inner;
    return reshape(masked(reshape(chunk, apart), major, halo, rows, border), chunk.shape());
  }
  const Expr steps = arange(*chunk.builder, chunk.size(cut.dim));
  const Expr rows = steps + scalar_like(steps, start(cut.part, halo));
  const Expr inside = pointwise(
      "logical_and", {le(scalar_like(rows, 0.0), rows), lt(rows, scalar_like(rows, size))});
  Shape column(chunk.rank() - cut.dim, 1);
  column[0] = chunk.size(cut.dim);
  return where(reshape(inside, column), chunk, scalar_like(chunk, border));
}

}  // namespace koila
