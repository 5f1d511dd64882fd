#include "compiler/import/compose/indexing.h"

#include <algorithm>

#include "compiler/import/compose/opaque.h"
#include "compiler/ops/custom_gradient.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

Size clamp_bound(Builder& builder, Size bound, const Size& size, const Size& low,
                 const Size& high) {
  if (const auto constant = bound.constant()) {
    if (*constant >= kEndless) return high;
    if (*constant <= -kEndless) return low;
  }
  if (!builder.assume_at_most(0, bound)) bound = bound + size;
  if (!builder.assume_at_most(low, bound)) return low;
  return builder.assume_at_most(bound, high) ? bound : high;
}

Expr with_size(std::string_view op, Expr x, const Size& size) {
  return pointwise(op, {x, scalar_like(x, size)});
}

/// One index into the merged dimensions from `first` on.
Expr merged_index(Expr x, int first, const std::vector<Expr>& indices) {
  if (indices.empty() || first + std::ssize(indices) > x.rank()) {
    fail(x.type(), " cannot take ", indices.size(), " indices from axis ", first, " on");
  }
  if (indices.size() == 1) return wrap_index(indices[0], x.size(first));
  Expr merged = value_of(*x.builder, 0);
  for (int i = 0; i < std::ssize(indices); ++i) {
    const Size size = x.size(first + i);
    // A bad index could land inside the merged dimension. Looking each one up reports it.
    const Expr checked = take(arange(*x.builder, size), 0, wrap_index(indices[i], size));
    merged = i == 0 ? checked : with_size("mul", merged, size) + checked;
  }
  return merged;
}

/// True where no later element along `dim` has the same index.
Expr is_last_of_its_kind(Expr index, int dim) {
  Builder& builder = *index.builder;
  const Size count = index.size(dim);
  // The sort is stable, so each run of equal indices ends with the last of them.
  const auto [sorted, order] = topk(index, dim, count, false);
  const Expr place = arange(builder, count);
  const Expr next = with_size("add", place, 1);
  const Expr has_next = with_size("lt", next, count);
  const Expr differs = pointwise("ne", {sorted, take(sorted, dim, where(has_next, next, place))});
  const Expr ends_run = pointwise(
      "logical_or", {differs, along(pointwise("logical_not", {has_next}), dim, index.rank())});
  return cast(scatter_add(zeros_like(index), dim, order, cast(ends_run, DType::i64)),
              DType::boolean);
}

/// `index` has x's rank, is wrapped already, and like `source` it broadcasts to `shape`.
Expr scatter_to(Expr x, int dim, Expr index, Expr source, const Shape& shape, Scattering how) {
  // The kernel adds up floats, i32 and i64.
  if (!is_floating(x.dtype()) && element_bytes(x.dtype()) < 4) {
    return cast(scatter_to(cast(x, DType::i64), dim, index, cast(source, DType::i64), shape, how),
                x.dtype());
  }
  const auto added = [&](Expr to, Expr what) {
    return scatter_add(to, dim, broadcast_to(index, shape), broadcast_to(what, shape));
  };
  if (how == Scattering::add) return added(x, source);
  if (how != Scattering::write && how != Scattering::write_once) {
    const std::string reduce = how == Scattering::multiply  ? "prod"
                               : how == Scattering::maximum ? "amax"
                                                            : "amin";
    return opaque(*x.builder, "aten::scatter_reduce",
                  {{"self", x},
                   {"dim", Size(dim)},
                   {"index", broadcast_to(index, shape)},
                   {"src", broadcast_to(source, shape)},
                   {"reduce", reduce}})[0];
  }
  if (how == Scattering::write && shape[dim] != 1 && product(shape) != 0) {
    const Expr wins = is_last_of_its_kind(index, dim);
    source = with_gradient_of(where(wins, source, scalar_like(x, 0)), source);
  }
  Shape places = index.shape();
  places[dim] = x.size(dim);
  const Expr hits = scatter_add(full(*x.builder, places, DType::i64, 0), dim, index,
                                full(*x.builder, index.shape(), DType::i64, 1));
  return where(with_size("eq", hits, 0), x, added(zeros_like(x), source));
}

}  // namespace

Expr slice(Expr x, int dim, const Size& start, const Size& end, std::int64_t step) {
  if (step == 0 || step <= -kEndless || step >= kEndless) fail("a slice cannot step by ", step);
  Builder& builder = *x.builder;
  const Size size = x.size(dim);
  const Size low = step > 0 ? 0 : -1;
  const Size from = clamp_bound(builder, start, size, low, size + low);
  const Size to = clamp_bound(builder, end, size, low, size + low);
  const Size span = step > 0 ? to - from : from - to;
  if (!builder.assume_at_most(0, span)) return narrow(x, dim, 0, 0);
  if (step == 1) return span == size ? x : narrow(x, dim, from, span);
  const Expr steps = arange(builder, ceil_div(span, std::abs(step)));
  return take(x, dim, with_size("add", with_size("mul", steps, step), from));
}

Expr select(Expr x, int dim, const Size& position) {
  Builder& builder = *x.builder;
  const Size size = x.size(dim);
  const Size start = builder.assume_at_most(0, position) ? position : position + size;
  if (!builder.assume_at_most(0, start) || !builder.assume_at_most(start + 1, size)) {
    fail("the index ", position, " is outside axis ", dim, " of ", x.type());
  }
  return squeeze(narrow(x, dim, start, 1), dim);
}

Expr flip(Expr x, int dim) { return slice(x, dim, kEndless, -kEndless, -1); }

Expr roll(Expr x, int dim, const Size& shift) {
  const Size size = x.size(dim);
  return take(x, dim,
              with_size("remainder", with_size("sub", arange(*x.builder, size), shift), size));
}

Expr wrap_index(Expr index, const Size& size) {
  if (is_floating(index.dtype())) fail("an index cannot be ", index.type());
  index = cast(index, DType::i64);
  return where(with_size("lt", index, 0), with_size("add", index, size), index);
}

Expr take_many(Expr x, int first, const std::vector<Expr>& indices) {
  const Expr index = merged_index(x, first, indices);
  return take(flatten(x, first, first + static_cast<int>(indices.size())), first, index);
}

Expr gather_elements(Expr x, int dim, Expr index) {
  dim = wrap_dim(dim, x.rank());
  if (index.rank() != x.rank()) fail(index.type(), " cannot index the elements of ", x.type());
  for (int other = 0; other < x.rank(); ++other) {
    if (other == dim || x.size(other) == index.size(other)) continue;
    // Two names that agree at the hints are one size, which `gather` goes on to require.
    if (x.builder->hint(x.size(other)) != x.builder->hint(index.size(other))) {
      x = narrow(x, other, 0, index.size(other));
    }
  }
  return gather(x, dim, wrap_index(index, x.size(dim)));
}

Expr scatter_elements(Expr x, int dim, Expr index, Expr source, Scattering how) {
  dim = wrap_dim(dim, x.rank());
  if (index.rank() != x.rank()) fail(index.type(), " cannot index the elements of ", x.type());
  for (int other = 0; other < x.rank(); ++other) {
    const Size size = index.size(other);
    if (other == dim || x.builder->hint(x.size(other)) == x.builder->hint(size)) continue;
    const std::vector<Expr> parts = split(x, other, {size, x.size(other) - size});
    return cat({scatter_elements(parts[0], dim, index, source, how), parts[1]}, other);
  }
  return scatter_to(x, dim, wrap_index(index, x.size(dim)), source, index.shape(), how);
}

Expr put_many(Expr x, int first, const std::vector<Expr>& indices, Expr source, Scattering how) {
  const Expr index = merged_index(x, first, indices);
  const Expr merged = flatten(x, first, first + static_cast<int>(indices.size()));
  Shape read = merged.shape();
  const Shape places = index.shape();
  read.insert(read.erase(read.begin() + first), places.begin(), places.end());
  source = flatten(broadcast_to(source, read), first, first + index.rank());
  Shape line(merged.rank(), 1);
  line[first] = product(places);
  return reshape(scatter_to(merged, first, reshape(index, line), source, source.shape(), how),
                 x.shape());
}

Expr pad_border(Expr x, int dim, Size before, Size after, Border border, double value) {
  Builder& builder = *x.builder;
  // A border at one end may copy elements that are cropped at the other.
  const bool crops_first = border == Border::constant || border == Border::wrap ||
                           builder.assume_at_most(0, before * after);
  if (crops_first && !builder.assume_at_most(0, before)) {
    x = narrow(x, dim, -before, x.size(dim) + before);
    before = 0;
  }
  if (crops_first && !builder.assume_at_most(0, after)) {
    x = narrow(x, dim, 0, x.size(dim) + after);
    after = 0;
  }
  if (before == Size(0) && after == Size(0)) return x;
  if (border == Border::constant) return pad(x, dim, before, after, value);

  const Size size = x.size(dim);
  const Expr place = with_size("sub", arange(builder, before + size + after), before);
  if (border == Border::wrap) return take(x, dim, with_size("remainder", place, size));
  std::optional<Nearby> nearby;
  if (const auto added = (before + after).constant();
      crops_first && added && before.constant() && dim > 1)
    nearby = {.reach = (2 * *added) + 1};
  if (border == Border::edge) return take(x, dim, clamp_index(place, size), nearby);
  const Size period = max(2 * size - 2, 1);
  const Expr phase = with_size("remainder", place, period);
  return take(x, dim, pointwise("minimum", {phase, scalar_like(phase, period) - phase}), nearby);
}

Expr crop_or_pad(Expr x, int dim, const Size& length) {
  return pad_border(x, dim, 0, length - x.size(dim), Border::constant, 0);
}

Expr triangle(Expr x, const Size& diagonal, bool upper) {
  const Expr edge = with_size("add", positions(x, -2), diagonal);
  const Expr column = positions(x, -1);
  return where(upper ? le(edge, column) : le(column, edge), x, scalar_like(x, 0));
}

Expr diagonal(Expr x, int first, int second, std::int64_t offset) {
  const Size width = x.size(second);
  const Size row = std::max<std::int64_t>(-offset, 0);
  const Size column = std::max<std::int64_t>(offset, 0);
  Size count = x.size(first) - row;
  if (!x.builder->assume_at_most(count, width - column)) count = width - column;
  if (!x.builder->assume_at_most(0, count)) count = 0;
  const Expr pairs = flatten(move_dim(x, second, first + 1), first, first + 2);
  const Expr steps = with_size("mul", arange(*x.builder, count), width + 1);
  return take(pairs, first, offset == 0 ? steps : with_size("add", steps, row * width + column));
}

}  // namespace koila
