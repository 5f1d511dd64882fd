#include "compiler/import/compose/shapes.h"

#include <algorithm>

#include "runtime/plan/parts.h"
#include "runtime/support/fail.h"

namespace koila {

Expr value_of(Builder& builder, const Size& size, DType dtype) {
  return full(builder, {}, dtype, size);
}

std::int64_t fixed(Builder& builder, const Size& size) {
  if (has_data_size(size)) fail("it needs a fixed size, and ", size, " depends on the data");
  const std::int64_t value = builder.hint(size);
  builder.require_equal(size, value);
  return value;
}

std::int64_t step_count(Builder& builder, const Size& size) {
  const std::int64_t count = fixed(builder, size);
  if (count > kMaxSteps) fail(count, " steps are too many to unroll: the limit is ", kMaxSteps);
  return count;
}

Shape as_sizes(const Ints& sizes) { return {sizes.begin(), sizes.end()}; }

Shape part_of(const Shape& shape, int from, int to) {
  if (from < 0 || from > to || to > std::ssize(shape)) {
    fail("the shape ", shape, " has no dimensions from ", from, " to ", to);
  }
  return {shape.begin() + from, shape.begin() + to};
}

Dims dims_between(int from, int to) {
  Dims dims;
  for (int dim = from; dim < to; ++dim) dims.push_back(dim);
  return dims;
}

Dims wrap_dims(const Ints& dims, int rank) {
  Dims wrapped;
  for (const std::int64_t dim : dims) wrapped.push_back(wrap_dim(dim, rank));
  std::ranges::sort(wrapped);
  if (const auto twice = std::ranges::adjacent_find(wrapped); twice != wrapped.end()) {
    fail("axis ", *twice, " is named twice");
  }
  return wrapped;
}

Shape infer_shape(Builder& builder, Shape shape, const Size& count) {
  const auto unknown = std::ranges::find(shape, Size(-1));
  if (unknown == shape.end()) return shape;
  if (std::ranges::count(shape, Size(-1)) > 1) fail("the shape ", shape, " has -1 twice");
  const Size rest = -product(shape);
  if (builder.hint(rest) <= 0) fail("the -1 in the shape ", shape, " could be any size");
  const std::optional<Size> exact = divide_exactly(count, rest);
  *unknown = exact ? *exact : floor_div(count, rest);
  return shape;
}

Expr regroup(Expr x, int from, int to, const Shape& sizes) {
  Shape shape = part_of(x.shape(), 0, from);
  const Shape tail = part_of(x.shape(), to, x.rank());
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  shape.insert(shape.end(), tail.begin(), tail.end());
  return reshape(x, shape);
}

Expr flatten(Expr x, int from, int to) {
  return regroup(x, from, to, {product(part_of(x.shape(), from, to))});
}

Expr squeeze_ones(Expr x, const Dims& dims) {
  Dims ones;
  for (const int dim : dims) {
    if (x.builder->assume_equal(x.size(dim), 1)) ones.push_back(dim);
  }
  Shape shape = x.shape();
  for (auto dim = ones.rbegin(); dim != ones.rend(); ++dim) shape.erase(shape.begin() + *dim);
  return reshape(x, shape);
}

Expr move_dim(Expr x, int from, int to) {
  from = wrap_dim(from, x.rank());
  to = wrap_dim(to, x.rank());
  if (from == to) return x;
  Dims order = all_dims(x);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return permute(x, order);
}

Expr along(Expr vector, int dim, int rank) {
  Shape shape(rank - wrap_dim(dim, rank), 1);
  shape[0] = product(vector.shape());
  return reshape(vector, shape);
}

Expr positions(Expr x, int dim) { return along(arange(*x.builder, x.size(dim)), dim, x.rank()); }

Shape broadcast_shapes(Builder& builder, const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast_shapes(builder, b, a);
  Shape shape = a;
  for (std::size_t i = 0; i < b.size(); ++i) {
    Size& size = shape[a.size() - b.size() + i];
    if (size == Size(1)) {
      size = b[i];
    } else if (b[i] != Size(1)) {
      builder.require_equal(size, b[i]);
    }
  }
  return shape;
}

Expr broadcast_to(Expr x, const Shape& shape) {
  if (x.shape() == shape) return x;
  const int missing = static_cast<int>(shape.size()) - x.rank();
  if (missing < 0) fail(x.type(), " cannot be broadcast to ", shape);
  return expand(missing == 0 ? x : regroup(x, 0, 0, Shape(missing, 1)), shape);
}

Expr tile(Expr x, const Shape& repeats) {
  if (std::ssize(repeats) != x.rank()) fail(x.type(), " cannot be tiled by ", repeats);
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (repeats[dim] == Size(1)) continue;
    Shape shape = x.shape();
    shape.insert(shape.begin() + dim, repeats[dim]);
    x = flatten(expand(unsqueeze(x, dim), shape), dim, dim + 2);
  }
  return x;
}

Expr stack(const std::vector<Expr>& parts, int dim) {
  if (parts.empty()) fail("there is nothing to stack");
  dim = wrap_dim(dim, parts[0].rank() + 1);
  std::vector<Expr> layers;
  layers.reserve(parts.size());
  for (const Expr part : parts) layers.push_back(unsqueeze(part, dim));
  return cat(layers, dim);
}

std::vector<Expr> unstack(Expr x, int dim) {
  const std::int64_t count = step_count(*x.builder, x.size(dim));
  if (count == 0) return {};
  std::vector<Expr> parts = split(x, dim, Shape(count, 1));
  for (Expr& part : parts) part = squeeze(part, dim);
  return parts;
}

std::vector<Expr> split_every(Expr x, int dim, const Size& length) {
  if (x.builder->hint(length) <= 0) fail("a split cannot have parts of length ", length);
  const std::int64_t count = step_count(*x.builder, ceil_div(x.size(dim), length));
  if (count <= 1) return {x};
  Shape lengths(count, length);
  lengths.back() = x.size(dim) - length * (count - 1);
  return split(x, dim, lengths);
}

Expr depth_to_space(Expr x, std::int64_t block, bool channels_first) {
  if (x.rank() != 4 || block < 1) fail(x.type(), " cannot be unpacked in blocks of ", block);
  const Size channels = floor_div(x.size(1), Size(block) * block);
  x = channels_first ? permute(regroup(x, 1, 2, {channels, block, block}), {0, 1, 4, 2, 5, 3})
                     : permute(regroup(x, 1, 2, {block, block, channels}), {0, 3, 4, 1, 5, 2});
  return flatten(flatten(x, 4, 6), 2, 4);
}

Expr space_to_depth(Expr x, std::int64_t block, bool channels_first) {
  if (x.rank() != 4 || block < 1) fail(x.type(), " cannot be packed in blocks of ", block);
  x = regroup(x, 2, 4, {floor_div(x.size(2), block), block, floor_div(x.size(3), block), block});
  return flatten(permute(x, channels_first ? Dims{0, 1, 3, 5, 2, 4} : Dims{0, 3, 5, 1, 2, 4}), 1,
                 4);
}

}  // namespace koila
