#include <cmath>

#include "compiler/ops/families.h"
#include "compiler/ops/window.h"

namespace koila {
namespace {

Shape pooled_shape(const Typing& s, const Shape& x) {
  const Window window = window_of(s);
  const auto kernel = s.integers("kernel");
  if (kernel.size() != window.stride.size() || std::ssize(x) != s.rank()) fail("the ranks differ");
  Shape y{x[0], x[1]};
  for (std::size_t d = 0; d < kernel.size(); ++d) {
    if (kernel[d] < 1) fail("the kernel cannot be ", shape_of(kernel));
    y.push_back(window_count(window, d, x[d + 2], kernel[d], s.get<bool>("ceil_mode")));
  }
  return y;
}

Reach reach_of(const Signature& s, int dim) {
  const Window window = window_of(s);
  return {window.stride[dim - 2], window.padding[dim - 2],
          ((s.integers("kernel")[dim - 2] - 1) * window.dilation[dim - 2]) + 1};
}

Factors pool_factors(const Signature& s, bool backward, double border = 0) {
  Dims spatial = row_major(s.rank());
  spatial.erase(spatial.begin(), spatial.begin() + 2);
  Factors factors = s.parallel(s.in(0).shape, spatial);
  std::vector<DimFactors*> places;
  for (DimFactors& tensor : backward ? factors.operands : factors.results)
    places.push_back(&tensor);
  const Shape& x = backward ? s.out().shape : s.in(0).shape;
  const Shape& y = backward ? s.in(0).shape : s.out().shape;
  for (const int dim : spatial) {
    Factor& factor = add_places(factors, dim, x[dim], y[dim], reach_of(s, dim), backward,
                                (backward ? factors.results : factors.operands)[0], places);
    factor.haloed = s.arity();
    factor.border = border;
  }
  return factors;
}

/// Turns indices into the spatial dimensions of `from` into those of a tensor that has `length`
/// rows along `dim`, and whose row `shift` is the first of `from`. They always land inside it.
Expr moved_indices(Expr indices, const Shape& from, int dim, const Size& shift,
                   const Size& length) {
  const auto number = [&](const Size& size) { return scalar_like(indices, size); };
  const Expr width = number(product({from.begin() + dim + 1, from.end()}));
  const Expr line = indices / width;
  const Expr plane = dim == 2 ? number(0) : line / number(from[dim]);
  const Expr row = clamp_index(line - plane * number(from[dim]) + number(shift), length);
  return indices + (plane * number(length) + row - line) * width;
}

std::vector<Expr> max_pool_tile(const Signature& s, const Tile& tile) {
  const Reach reach = reach_of(s, tile.dim);
  const Expr x = reach.under_places(tile);
  const std::vector<Expr> local = x.builder->nodes("koila::max_pool", {x}, unpadded(s, tile));
  return {local[0], moved_indices(local[1], x.shape(), tile.dim, reach.first(tile, false),
                                  s.in(0).shape[tile.dim])};
}

Expr unpool_tile(const Signature& s, const Tile& tile, const std::vector<Expr>& operands) {
  const Reach reach = reach_of(s, tile.dim);
  Attributes attributes = unpadded(s, tile);
  std::get<Shape>(attributes["shape"])[tile.dim] = reach.wide_length(tile);
  return reach.owned(tile, operands[0].builder->node(s.node().op->name, operands, attributes));
}

std::vector<Expr> max_unpool_tile(const Signature& s, const Tile& tile) {
  const Reach reach = reach_of(s, tile.dim);
  const Expr indices = moved_indices(tile.operands[1], s.out().shape, tile.dim,
                                     -reach.first(tile, true), reach.wide_length(tile));
  return {unpool_tile(s, tile, {tile.operands[0], indices})};
}

/// A tile's windows are all full. This scales `places` for those that have fewer elements to
/// count in the whole tensor, of this `length`.
Expr recounted(const Signature& s, const Tile& tile, Expr places, const Size& length,
               bool backward) {
  const Reach reach = reach_of(s, tile.dim);
  const std::int64_t margin = s.get<bool>("count_padding") ? reach.padding : 0;
  if (margin == reach.padding && !s.get<bool>("ceil_mode")) return places;
  const Expr steps = arange(*places.builder, places.size(tile.dim));
  const auto number = [&](const Size& size) { return scalar_like(steps, size); };
  const Expr start = steps * number(reach.stride) + number(reach.first(tile, backward));
  const Expr count = pointwise("minimum", {start + number(reach.span), number(length + margin)}) -
                     pointwise("maximum", {start, number(-margin)});
  Shape column(places.rank() - tile.dim, 1);
  column[0] = places.size(tile.dim);
  const Expr divisor = cast(pointwise("maximum", {count, number(1)}), places.dtype());
  return places * reshape(static_cast<double>(reach.span) / divisor, column);
}

std::vector<Expr> average_tile(const Signature& s, const Tile& tile) {
  const Expr x = reach_of(s, tile.dim).under_places(tile);
  const Expr y = x.builder->node("koila::avg_pool", {x}, unpadded(s, tile));
  return {recounted(s, tile, y, s.in(0).shape[tile.dim], false)};
}

std::vector<Expr> average_unpool_tile(const Signature& s, const Tile& tile) {
  const Expr gradient = recounted(s, tile, tile.operands[0], s.out().shape[tile.dim], true);
  return {unpool_tile(s, tile, {gradient})};
}

/// The gradient operator of a pooling node, which gives a tensor like the node's input.
Gradients unpool(const Backward& b, std::string_view op, const std::vector<Expr>& operands) {
  Attributes attributes = b.node().attributes;
  attributes["shape"] = b.x().shape();
  return {b.x().builder->node(op, operands, attributes)};
}

std::vector<Type> unpooled_types(const Typing& s, std::size_t arity) {
  s.operands(arity, arity);
  for (std::size_t i = 0; i < arity; ++i)
    s.same(s.in(i).shape, pooled_shape(s, s.get<Shape>("shape")));
  return {{s.floating({0}), s.get<Shape>("shape")}};
}

void lower_average(Lowering& l) {
  const Order order = channels_last(l.rank());
  const View x = l.operand(0, order);
  l.call(l.node().op->name, {l.result(0, order), x, l.get<Shape>("kernel"), l.get<Shape>("stride"),
                             l.get<Shape>("padding"), l.get<bool>("count_padding")});
}

Attributes pool_attributes(const std::vector<std::int64_t>& kernel, const Window& window,
                           bool ceil_mode) {
  Attributes attributes = attributes_of(window);
  attributes["kernel"] = shape_of(kernel);
  attributes["ceil_mode"] = ceil_mode;
  return attributes;
}

Attributes average_attributes(const std::vector<std::int64_t>& kernel, const Window& window,
                              bool ceil_mode, bool count_padding) {
  Attributes attributes = pool_attributes(kernel, window, ceil_mode);
  attributes["count_padding"] = count_padding;
  return attributes;
}

void define_max_pool(OperatorTable& table) {
  define(
      table,
      {.name = "koila::max_pool",
       .types =
           [](const Typing& s) {
             s.operands(1, 1);
             const Shape shape = pooled_shape(s, s.in(0).shape);
             return std::vector<Type>{{s.floating({0}), shape}, {DType::i32, shape}};
           },
       .factors = [](const Signature& s) { return pool_factors(s, false, -HUGE_VAL); },
       .whole = "pools along it",
       .gradient =
           [](const Backward& b) { return unpool(b, "koila::max_pool_grad", {b.grad(), b.y(1)}); },
       .tile = max_pool_tile,
       .lower =
           [](Lowering& l) {
             const Order order = channels_last(l.rank());
             const View x = l.operand(0, order);
             l.call("koila::max_pool",
                    {l.result(0, order), l.result(1, order), x, l.get<Shape>("kernel"),
                     l.get<Shape>("stride"), l.get<Shape>("padding"), l.get<Shape>("dilation")});
           },
       .selects = true,
       .samples = {{{f32({3, 4, 8, 7})}, pool_attributes({3, 2}, {{2, 2}, {1, 0}, {1, 2}}, true)},
                   {{f32({3, 4, 9, 7})},
                    pool_attributes({3, 2}, {{3, 2}, {0, 1}, {1, 1}}, false)}}});
  define(table, {.name = "koila::max_pool_grad",
                 .types = [](const Typing& s) { return unpooled_types(s, 2); },
                 .factors = [](const Signature& s) { return pool_factors(s, true); },
                 .whole = "pools along it",
                 .tile = max_unpool_tile,
                 .lower =
                     [](Lowering& l) {
                       const Order order = channels_last(l.rank());
                       const View dy = l.operand(0, order);
                       l.call("koila::max_pool_grad",
                              {l.result(0, order), dy, l.operand(1, order)});
                     }});
}

}  // namespace

void define_pooling(OperatorTable& table) {
  define_max_pool(table);
  const Window window{{2, 2}, {1, 0}, {1, 1}};
  define(
      table,
      {.name = "koila::avg_pool",
       .types =
           [](const Typing& s) {
             s.operands(1, 1);
             if (product(s.get<Shape>("dilation")) != 1) fail("it cannot be dilated");
             return std::vector<Type>{{s.floating({0}), pooled_shape(s, s.in(0).shape)}};
           },
       .factors = [](const Signature& s) { return pool_factors(s, false); },
       .whole = "pools along it",
       .gradient = [](const Backward& b) { return unpool(b, "koila::avg_pool_grad", {b.grad()}); },
       .tile = average_tile,
       .lower = lower_average,
       .samples = {{{f32({3, 4, 8, 7})}, average_attributes({3, 2}, window, true, true)},
                   {{f32({3, 4, 8, 7})}, average_attributes({3, 2}, window, false, false)}}});
  define(table, {.name = "koila::avg_pool_grad",
                 .types = [](const Typing& s) { return unpooled_types(s, 1); },
                 .factors = [](const Signature& s) { return pool_factors(s, true); },
                 .whole = "pools along it",
                 .tile = average_unpool_tile,
                 .lower = lower_average});
}

std::pair<Expr, Expr> max_pool(Expr x, const std::vector<std::int64_t>& kernel,
                               const Window& window, bool ceil_mode) {
  const auto both =
      x.builder->nodes("koila::max_pool", {x}, pool_attributes(kernel, window, ceil_mode));
  return {both[0], cast(both[1], DType::i64)};
}

Expr avg_pool(Expr x, const std::vector<std::int64_t>& kernel, const Window& window, bool ceil_mode,
              bool count_padding) {
  return x.builder->node("koila::avg_pool", {x},
                         average_attributes(kernel, window, ceil_mode, count_padding));
}

}  // namespace koila
