// ONNX's operators that read images at computed places, and those that write to such places.

#include <array>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/compose/indexing.h"
#include "compiler/import/compose/windows.h"
#include "compiler/import/onnx/call.h"

namespace koila {
namespace {

/// The four weighted pixels around each place, as [places..., C]. Those outside x, which is
/// [N, C, H, W], are 0. `image` says which of the N each place is in.
std::vector<Expr> bilinear_terms(Expr x, Expr image, Expr row, Expr column) {
  if (x.rank() != 4) fail("it takes [batch, channels, height, width], not ", x.type());
  const auto neighbour = [&](Expr place, int dim, double step) {
    const Expr whole = pointwise("floor", {place}) + step;
    const Expr index = clamp_index(cast(whole, DType::i64), x.size(dim));
    const Expr is_inside = eq(index, cast(whole, DType::i64));
    return std::pair(index, where(is_inside, 1.0 - abs(place - whole), scalar_like(place, 0)));
  };
  const Expr pixels = flatten(move_dim(x, 1, 3), 0, 3);
  std::vector<Expr> terms;
  for (const double down : {0, 1}) {
    for (const double right : {0, 1}) {
      const auto [i, i_weight] = neighbour(row, 2, down);
      const auto [j, j_weight] = neighbour(column, 3, right);
      const Expr index = (image * scalar_like(i, x.size(2)) + i) * scalar_like(j, x.size(3)) + j;
      terms.push_back(take(pixels, 0, index) * cast(unsqueeze(i_weight * j_weight, -1), x.dtype()));
    }
  }
  return terms;
}

Expr combined(std::string_view op, const std::vector<Expr>& terms) {
  return pointwise(op, {pointwise(op, {terms[0], terms[1]}), pointwise(op, {terms[2], terms[3]})});
}

/// Samples are [regions, rows, samples of a row, columns, samples of a column].
Results roi_align(OnnxCall& c) {
  constexpr int kRank = 5;
  const Expr x = c.input();
  const std::int64_t samples = c.integer("sampling_ratio", 0);
  if (samples < 1) fail("sampling_ratio = 0, where the data decide the work, is not supported");
  const bool centred =
      c.choice("coordinate_transformation_mode", {"half_pixel", "output_half_pixel"}) == 0 &&
      c.opset >= 16;
  const Expr boxes = widened(c.input(1)) * c.number("spatial_scale", 1) - (centred ? 0.5 : 0);
  Expr is_inside = full(c.context, {}, DType::boolean, 1);
  const auto places = [&](int corner, int dim, std::int64_t bins) {
    const Expr start = along(select(boxes, 1, corner), 0, kRank);
    Expr extent = along(select(boxes, 1, corner + 2), 0, kRank) - start;
    if (!centred) extent = pointwise("maximum", {extent, scalar_like(extent, 1)});
    const Expr steps = cast(arange(c.context, Size(bins) * samples), boxes.dtype()) + 0.5;
    const Shape shape = dim == 2 ? Shape{bins, samples, 1, 1} : Shape{bins, samples};
    const Expr place =
        start + extent * reshape(steps / scalar_like(steps, Size(bins) * samples), shape);
    const Expr size = scalar_like(place, x.size(dim));
    is_inside = pointwise("logical_and",
                          {is_inside, eq(place, clamp(place, scalar_like(place, -1), size))});
    return clamp(place, scalar_like(place, 0), size - 1.0);
  };
  const Expr rows = places(1, 2, c.integer("output_height", 1));
  const Expr columns = places(0, 3, c.integer("output_width", 1));
  const bool averages = c.choice("mode", {"avg", "max"}) == 0;
  const Expr values = combined(averages ? "add" : "maximum",
                               bilinear_terms(x, along(c.input(2), 0, kRank), rows, columns));
  const Expr inside = where(unsqueeze(is_inside, -1), values, scalar_like(values, 0));
  return move_dim(squeeze(averages ? mean(inside, {2, 4}) : amax(inside, {2, 4}), {2, 4}), 3, 1);
}

Geometry listed_geometry(OnnxCall& c, const Ints& kernel) {
  const std::size_t count = kernel.size();
  const Ints pads = c.integers("pads", Ints(2 * count));
  const auto middle = pads.begin() + std::ssize(pads) / 2;
  return {kernel,
          c.integers("strides", Ints(count, 1)),
          c.integers("dilations", Ints(count, 1)),
          {pads.begin(), middle},
          {middle, pads.end()}};
}

/// Where each tap of each window lies along one dimension of this size, as [taps, windows].
Expr tap_places(Builder& builder, const Geometry& geometry, std::size_t i, const Size& size) {
  const Size room = size + geometry.before[i] + geometry.after[i] - geometry.span(i);
  const Expr starts = arange(builder, floor_div(room, geometry.stride[i]) + 1) *
                      value_of(builder, geometry.stride[i]);
  const Expr taps = arange(builder, geometry.kernel[i]) * value_of(builder, geometry.dilation[i]);
  return unsqueeze(taps, 1) + starts - value_of(builder, geometry.before[i]);
}

/// Samples are [N, offset groups, kernel rows, kernel columns, rows, columns].
Results deformable_convolution(OnnxCall& c) {
  c.ignore("kernel_shape");
  const Expr x = c.input(0);
  const Expr weight = c.input(1);
  const Geometry geometry = listed_geometry(c, kernel_of(weight));
  check_geometry(x, geometry);
  if (x.rank() != 4) fail("only two spatial dimensions are supported");
  const Size groups = c.integer("offset_group", 1);
  const Expr rows = tap_places(c.context, geometry, 0, x.size(2));
  const Expr columns = tap_places(c.context, geometry, 1, x.size(3));
  const Shape taps{groups, rows.size(0), columns.size(0)};
  const Expr offsets = widened(regroup(c.input(2), 1, 2, {taps[0], taps[1], taps[2], 2}));
  const auto moved = [&](Expr places, int side) {
    return cast(places, offsets.dtype()) + select(offsets, 4, side);
  };
  const Expr images = regroup(x, 0, 2, {x.size(0) * groups, floor_div(x.size(1), groups)});
  const Expr image = reshape(positions(images, 0), {x.size(0), groups, 1, 1, 1, 1});
  Expr values = combined(
      "add",
      bilinear_terms(images, image, moved(reshape(rows, {rows.size(0), 1, rows.size(1), 1}), 0),
                     moved(reshape(columns, {columns.size(0), 1, columns.size(1)}), 1)));
  if (c.has(4)) values = values * unsqueeze(regroup(c.input(4), 1, 2, taps), -1);
  const Expr patches = flatten(move_dim(values, -1, 2), 1, 5);
  return conv(patches, regroup(weight, 1, 4, {product(part_of(weight.shape(), 1, 4)), 1, 1}),
              c.optional(3), {{1, 1}, {0, 0}, {1, 1}}, c.integer("group", 1));
}

Results columns_to_image(OnnxCall& c) {
  const Shape image = c.context.sizes(c.input(1));
  const Geometry geometry = listed_geometry(c, c.context.integers(c.input(2)));
  const Size taps = product(as_sizes(geometry.kernel));
  Expr x = c.input();
  Shape shape{x.size(0), floor_div(x.size(1), taps)};
  shape.insert(shape.end(), image.begin(), image.end());
  check_geometry(full(c.context, shape, x.dtype(), 0), geometry);

  // Each place is numbered in the image, and one in the padding gets the number after the last.
  const int count = static_cast<int>(image.size());
  Expr index = value_of(c.context, 0);
  Expr is_inside = full(c.context, {}, DType::boolean, 1);
  for (int i = 0; i < count; ++i) {
    const Expr places = tap_places(c.context, geometry, i, image[i]);
    Shape spread(2 * image.size(), 1);
    spread[i] = places.size(0);
    spread[count + i] = places.size(1);
    const Expr place = reshape(places, spread);
    index = index * value_of(c.context, image[i]) + place;
    is_inside = pointwise("logical_and", {is_inside, eq(place, clamp_index(place, image[i]))});
  }
  index = flatten(where(is_inside, index, value_of(c.context, product(image))), 0, 2 * count);
  x = reshape(x, {shape[0], shape[1], index.size(0)});
  const Expr sums =
      put_many(full(c.context, {shape[0], shape[1], product(image) + 1}, x.dtype(), 0), 2, {index},
               x, Scattering::add);
  return reshape(narrow(sums, 2, 0, product(image)), shape);
}

Results max_unpool(OnnxCall& c) {
  const Expr x = c.input();
  const Geometry geometry = listed_geometry(c, c.get<Ints>("kernel_shape"));
  check_geometry(x, geometry);
  Shape shape = x.shape();
  for (std::size_t i = 0; i < geometry.kernel.size(); ++i) {
    shape[i + 2] = (shape[i + 2] - 1) * geometry.stride[i] + geometry.span(i) - geometry.before[i] -
                   geometry.after[i];
  }
  // ONNX's reference and onnxruntime count the indices in different shapes.
  if (c.has(2) && c.context.sizes(c.input(2)) != shape)
    fail("an output_shape other than ", shape, " is not supported");
  return reshape(put_many(full(c.context, {product(shape)}, x.dtype(), 0), 0, {c.input(1)}, x),
                 shape);
}

}  // namespace

void add_onnx_sampling(OnnxTable& t) {
  t.insert({{"RoiAlign", roi_align},
            {"DeformConv", deformable_convolution},
            {"Col2Im", columns_to_image},
            {"MaxUnpool", max_unpool}});
}

}  // namespace koila
