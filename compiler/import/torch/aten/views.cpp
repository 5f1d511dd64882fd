// ATen's operators that give elements another shape or order.

#include <algorithm>

#include "compiler/import/compose/indexing.h"
#include "compiler/import/torch/aten/call.h"

namespace koila {
namespace {

using R = AtenResult;

R squeezed(AtenCall& c) {
  const Expr x = c.x();
  if (!c.has("dim") || x.rank() == 0) return squeeze_ones(x, all_dims(x));
  return squeeze_ones(x, wrap_dims(c.integers("dim"), x.rank()));
}

R expanded(AtenCall& c) {
  const Expr x = c.x();
  Shape shape = c.has("other") ? c.tensor("other").shape() : c.sizes("size");
  for (int dim = -1; dim >= -std::min<int>(x.rank(), std::ssize(shape)); --dim) {
    if (shape.end()[dim] == -1) shape.end()[dim] = x.size(dim);
  }
  return broadcast_to(x, shape);
}

R sliced(AtenCall& c) {
  const auto bound = [&](std::string_view name, std::int64_t absent) {
    return c.has(name) ? c.size(c.get(name)) : Size(absent);
  };
  if (is_tensor(c.at(0)))
    return c.context.range_of(c.x(), c.dim("dim", 0), bound("start", 0), bound("end", INT64_MAX),
                              c.integer("step", 1));
  const std::vector<AtenValue>& items = items_of(c.at(0)).items;
  const std::int64_t step = c.integer("step", 1);
  const Expr kept =
      slice(arange(c.context, std::ssize(items)), 0, bound("start", step > 0 ? 0 : INT64_MAX),
            bound("end", step > 0 ? INT64_MAX : INT64_MIN), step);
  std::vector<AtenValue> part;
  for (const std::int64_t i : c.context.integers(kept)) part.push_back(items[i]);
  return list_of(part);
}

R narrowed_to(AtenCall& c) {
  const Size size = c.x().size(c.dim());
  Size start = c.size(c.get("start"));
  const Size length = c.size(c.get("length"));
  if (!c.context.assume_at_most(0, start)) start = start + size;
  if (!c.context.assume_at_most(start + length, size))
    fail("it reaches past the end of ", c.x().type());
  return narrow(c.x(), c.dim(), start, length);
}

R split_up(AtenCall& c) {
  const int dim = c.dim("dim", 0);
  if (c.at(1).as<std::shared_ptr<AtenList>>() != nullptr)
    return split(c.x(), dim, c.sizes(c.arguments[1].name));
  if (c.op != "chunk") return split_every(c.x(), dim, c.size(c.at(1)));
  if (c.integer("chunks") < 1) fail("it needs at least one chunk");
  return split_every(c.x(), dim, ceil_div(c.x().size(dim), c.integer("chunks")));
}

R unflattened(AtenCall& c) {
  const int dim = c.dim();
  Shape shape = c.x().shape();
  const Shape sizes = infer_shape(c.context, c.sizes("sizes"), shape[dim]);
  shape.insert(shape.erase(shape.begin() + dim), sizes.begin(), sizes.end());
  return c.context.view(c.x(), shape);
}

R concatenated(AtenCall& c) {
  std::vector<Expr> parts = c.promoted(items_of(c.at(0)).items);
  if (parts.empty()) fail("there is nothing to join");
  if (c.op == "stack") return stack(parts, wrap_dim(c.integer("dim", 0), parts[0].rank() + 1));
  const Expr first = parts[0];
  std::erase_if(parts, [](Expr x) { return x.shape() == Shape{0}; });  // it suits any shape
  const std::int64_t dim = c.integer("dim", 0);
  return parts.empty() ? first : c.context.join(parts, wrap_dim(dim, parts[0].rank()));
}

R repeated(AtenCall& c) {
  Shape repeats = c.sizes(c.op == "tile" ? "dims" : "repeats");
  while (std::ssize(repeats) < c.x().rank()) repeats.insert(repeats.begin(), 1);
  return tile(regroup(c.x(), 0, 0, Shape(repeats.size() - c.x().rank(), 1)), repeats);
}

R interleaved(AtenCall& c) {
  const Expr x = c.has("dim") ? c.x() : flatten(c.x(), 0, c.x().rank());
  const int dim = wrap_dim(c.integer("dim", 0), x.rank());
  Shape repeats(x.rank() + 1, 1);
  repeats[dim + 1] = c.size(c.get("repeats"));
  return flatten(tile(unsqueeze(x, dim + 1), repeats), dim, dim + 2);
}

R broadcast_all(AtenCall& c) {
  std::vector<Expr> all = c.tensors(c.at(0));
  if (c.op == "meshgrid") {
    const bool swapped = c.text("indexing", "ij") == "xy" && all.size() > 1;
    for (int i = 0; i < std::ssize(all); ++i)
      all[i] = along(all[i], swapped && i < 2 ? 1 - i : i, static_cast<int>(all.size()));
  }
  Shape shape;
  for (const Expr x : all) shape = broadcast_shapes(c.context, shape, x.shape());
  std::vector<AtenValue> views;
  for (const AtenValue& base : items_of(c.at(0)).items)
    views.push_back(view_of(c, base, broadcast_to(all[views.size()], shape)));
  return list_of(views);
}

R moved(AtenCall& c) {
  const Ints from = c.integers("source");
  const Ints to = c.integers("destination");
  const int rank = c.x().rank();
  const Dims sources = wrap_dims(from, rank);
  if (sources.size() != wrap_dims(to, rank).size()) fail("it needs a place for each dimension");
  Dims order(rank, -1);
  for (std::size_t i = 0; i < from.size(); ++i)
    order[wrap_dim(to[i], rank)] = wrap_dim(from[i], rank);
  for (int dim = 0; dim < rank; ++dim) {
    if (!std::ranges::binary_search(sources, dim)) *std::ranges::find(order, -1) = dim;
  }
  return permute(c.x(), order);
}

R diagonal_of(AtenCall& c) {
  const bool last_two = c.op == "linalg_diagonal";
  const int rows = c.dim("dim1", last_two ? -2 : 0);
  const int columns = c.dim("dim2", last_two ? -1 : 1);
  const std::int64_t offset = c.integer("offset", 0);
  if (rows == columns || offset <= -kEndless || offset >= kEndless)
    fail("there is no such diagonal");
  const int first = std::min(rows, columns);
  return move_dim(
      diagonal(c.x(), first, std::max(rows, columns), rows < columns ? offset : -offset), first,
      -1);
}

void add_true_views(AtenTable& t) {
  constexpr Aliasing kind = Aliasing::view;
  t.add(
      "view _unsafe_view", [](AtenCall& c) -> R { return c.context.view(c.x(), c.sizes("size")); },
      kind);
  t.add(
      "view_as", [](AtenCall& c) -> R { return reshape(c.x(), c.tensor("other").shape()); }, kind);
  t.add("alias", [](AtenCall& c) -> R { return c.x(); }, kind);
  t.add("detach", [](AtenCall& c) -> R { return detach(c.x()); }, kind);
  t.add("unflatten", unflattened, kind);
  t.add("squeeze", squeezed, kind);
  t.add(
      "unsqueeze",
      [](AtenCall& c) -> R {
        return unsqueeze(c.x(), wrap_dim(c.integer("dim"), c.x().rank() + 1));
      },
      kind);
  t.add(
      "transpose swapdims",
      [](AtenCall& c) -> R {
        const int rank = std::max(c.x().rank(), 1);
        const int first = wrap_dim(c.integer("dim0"), rank);
        const int second = wrap_dim(c.integer("dim1"), rank);
        return first == second ? c.x() : transpose(c.x(), first, second);
      },
      kind);
  t.add(
      "swapaxes", [](AtenCall& c) -> R { return transpose(c.x(), c.dim("axis0"), c.dim("axis1")); },
      kind);
  t.add("mT mH adjoint", [](AtenCall& c) -> R { return transpose(c.x(), -1, -2); }, kind);
  t.add("movedim moveaxis", moved, kind);
  t.add("diagonal linalg_diagonal", diagonal_of, kind);
  t.add(
      "t numpy_T permute",
      [](AtenCall& c) -> R {
        Dims order;
        for (const std::int64_t dim : c.integers("dims"))
          order.push_back(wrap_dim(dim, c.x().rank()));
        for (int dim = c.x().rank(); c.op != "permute" && dim-- > 0;) order.push_back(dim);
        return permute(c.x(), order);
      },
      kind);
  t.add("expand expand_as broadcast_to", expanded, kind);
  t.add(
      "select", [](AtenCall& c) -> R { return select(c.x(), c.dim(), c.size(c.get("index"))); },
      kind);
  t.add("slice", sliced, kind);
  t.add("narrow", narrowed_to, kind);
  t.add("split split_with_sizes chunk", split_up, kind);
  t.add("unbind", [](AtenCall& c) -> R { return unstack(c.x(), c.dim("dim", 0)); }, kind);
}

}  // namespace

void add_aten_views(AtenTable& t) {
  add_true_views(t);
  constexpr Aliasing kind = Aliasing::view_or_copy;
  t.add("reshape", [](AtenCall& c) -> R { return c.context.view(c.x(), c.sizes("shape")); }, kind);
  t.add(
      "reshape_as", [](AtenCall& c) -> R { return reshape(c.x(), c.tensor("other").shape()); },
      kind);
  t.add("contiguous", [](AtenCall& c) -> R { return c.x(); }, kind);
  t.add(
      "flatten",
      [](AtenCall& c) -> R {
        const int rank = std::max(c.x().rank(), 1);
        const int end = wrap_dim(c.integer("end_dim", -1), rank) + 1;
        return flatten(c.x(), wrap_dim(c.integer("start_dim", 0), rank),
                       std::min(end, c.x().rank()));
      },
      kind);
  t.add("cat concat concatenate stack", concatenated);
  t.add("repeat tile", repeated);
  t.add("repeat_interleave", interleaved);
  t.add("broadcast_tensors meshgrid", broadcast_all);
  t.add("pixel_shuffle pixel_unshuffle", [](AtenCall& c) -> R {
    if (c.x().rank() != 4) return import_opaque(c);
    return c.op == "pixel_shuffle" ? depth_to_space(c.x(), c.integer("upscale_factor"), true)
                                   : space_to_depth(c.x(), c.integer("downscale_factor"), true);
  });
}

}  // namespace koila
