// ONNX's operators on images: convolutions, pooling, resizing and boxes.

#include "compiler/import/compose/windows.h"

#include <algorithm>
#include <cmath>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/compose/opaque.h"
#include "compiler/import/compose/resize.h"
#include "compiler/import/context/suppression.h"
#include "compiler/import/onnx/call.h"

namespace koila {
namespace {

enum class AutoPad : std::uint8_t { given, valid, same_upper, same_lower };

AutoPad auto_pad(OnnxCall& c) {
  return static_cast<AutoPad>(
      c.choice("auto_pad", {"NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"}));
}

Geometry given_geometry(OnnxCall& c, const Ints& kernel) {
  const std::size_t count = kernel.size();
  const Ints pads = c.integers("pads", Ints(2 * count));
  const auto middle = pads.begin() + std::ssize(pads) / 2;
  Geometry geometry{kernel,
                    c.integers("strides", Ints(count, 1)),
                    c.integers("dilations", Ints(count, 1)),
                    {pads.begin(), middle},
                    {middle, pads.end()},
                    c.flag("ceil_mode") && auto_pad(c) == AutoPad::given};
  check_geometry(c.input(), geometry);
  c.ignore("kernel_shape");
  return geometry;
}

Geometry geometry_of(OnnxCall& c, const Ints& kernel) {
  Geometry geometry = given_geometry(c, kernel);
  if (auto_pad(c) >= AutoPad::same_upper)
    pad_same(c.input(), geometry, auto_pad(c) == AutoPad::same_upper);
  return geometry;
}

Geometry pool_geometry(OnnxCall& c) { return geometry_of(c, c.get<Ints>("kernel_shape")); }

Results convolution(OnnxCall& c) {
  return convolve(c.input(0), c.input(1), c.optional(2), geometry_of(c, kernel_of(c.input(1))),
                  c.integer("group", 1));
}

Results transposed(OnnxCall& c) {
  const Expr x = c.input();
  Geometry geometry = given_geometry(c, kernel_of(c.input(1)));
  const std::size_t count = geometry.kernel.size();
  const Ints extra = c.integers("output_padding", Ints(count));
  const Ints wanted = c.integers("output_shape", {});
  if (extra.size() != count || (!wanted.empty() && wanted.size() != count)) {
    fail("its output_padding or output_shape does not suit ", x.type());
  }
  const AutoPad mode = auto_pad(c);
  for (std::size_t i = 0; i < count; ++i) {
    if (!wanted.empty() || mode >= AutoPad::same_upper) {
      const Size size = x.size(static_cast<int>(i) + 2);
      const Size whole = (size - 1) * geometry.stride[i] + geometry.span(i) + extra[i];
      const std::int64_t total =
          fixed(c.context, whole - (wanted.empty() ? size * geometry.stride[i] : wanted[i]));
      const std::int64_t cropped = std::max<std::int64_t>(total, 0);
      geometry.before[i] = mode == AutoPad::same_upper ? cropped / 2 : cropped - cropped / 2;
      geometry.after[i] = total - geometry.before[i];
    }
    geometry.after[i] = fixed(c.context, Size(geometry.after[i]) - extra[i]);
  }
  check_geometry(x, geometry);
  return convolve_transposed(x, c.input(1), c.optional(2), geometry, c.integer("group", 1));
}

Results max_pooling(OnnxCall& c) {
  const Expr x = c.input();
  auto [values, indices] = pool_max(x, pool_geometry(c));
  const bool column_major = c.flag("storage_order");
  if (!c.wants(1)) return values;
  Shape spatial = part_of(x.shape(), 2, x.rank());
  const Size area = product(spatial);
  if (column_major) {
    std::ranges::reverse(spatial);
    Dims order = dims_between(0, x.rank() - 2);
    std::ranges::reverse(order);
    indices = take(reshape(permute(reshape(arange(c.context, area), spatial), order), {area}), 0,
                   indices);
  }
  const Expr channel = positions(x, 0) * value_of(c.context, x.size(1)) + positions(x, 1);
  return std::vector{values, indices + channel * value_of(c.context, area)};
}

Results lp_pool(OnnxCall& c) {
  const auto p = static_cast<double>(c.integer("p", 2));
  return power(pool_sum(power(abs(c.input()), p), pool_geometry(c), Divisor::one), 1 / p);
}

Dims spatial_dims(OnnxCall& c) { return dims_between(2, c.input().rank()); }

Results local_response(OnnxCall& c) {
  const Expr x = c.input();
  const std::int64_t size = std::max<std::int64_t>(c.get<std::int64_t>("size"), -1);
  const Expr energy = sliding_sum(x * x, 1, (size - 1) / 2, size / 2);
  return x /
         power(energy * (c.number("alpha", 1e-4) / static_cast<double>(size)) + c.number("bias", 1),
               c.number("beta", 0.75));
}

Resizing resizing(OnnxCall& c) {
  Resizing how;
  how.mode = static_cast<Resizing::Mode>(c.choice("mode", {"nearest", "linear", "cubic"}));
  if (c.opset < 11) return how;
  how.coordinates = static_cast<Resizing::Coordinates>(c.choice(
      "coordinate_transformation_mode", {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",
                                         "align_corners", "asymmetric", "tf_half_pixel_for_nn"}));
  how.rounding = static_cast<Resizing::Rounding>(
      c.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}));
  how.cubic_a = c.number("cubic_coeff_a", -0.75);
  how.exclude_outside = c.flag("exclude_outside");
  how.antialias = c.flag("antialias");
  c.ignore("extrapolation_value");  // it is for tf_crop_and_resize
  return how;
}

/// Replaces sizes by the nearest ones that keep the aspect ratio, and gives their one scale.
double keep_aspect(OnnxCall& c, const Dims& dims, Shape& sizes, bool not_larger) {
  const auto real = [&](const Size& size) { return static_cast<double>(fixed(c.context, size)); };
  std::vector<double> ratios;
  ratios.reserve(dims.size());
  for (std::size_t i = 0; i < dims.size(); ++i)
    ratios.push_back(real(sizes[i]) / real(c.input().size(dims[i])));
  const double scale = not_larger ? std::ranges::min(ratios) : std::ranges::max(ratios);
  for (std::size_t i = 0; i < dims.size(); ++i)
    sizes[i] = std::llround(scale * real(c.input().size(dims[i])));
  return scale;
}

Results resize_to(OnnxCall& c) {
  Expr x = c.input();
  const Resizing how = resizing(c);
  Dims dims;
  for (const std::int64_t axis : c.integers("axes", {})) dims.push_back(wrap_dim(axis, x.rank()));
  if (dims.empty()) dims = all_dims(x);
  const std::size_t scales_at = c.opset < 11 ? 1 : 2;
  std::vector<double> scales;
  if (const auto* given = c.find<std::vector<double>>("scales")) scales = *given;
  if (c.has(scales_at)) scales = c.context.numbers(c.input(scales_at));
  Shape sizes = scales.empty() ? c.context.sizes(c.input(3)) : Shape();
  if (dims.empty() || scales.size() + sizes.size() != dims.size())
    fail("its sizes do not suit ", x.type());
  for (std::size_t i = 0; i < scales.size(); ++i)
    sizes.push_back(scaled_size(c.context, x.size(dims[i]), scales[i]));
  const std::size_t policy =
      c.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  if (policy != 0 && scales.empty())
    scales.assign(dims.size(), keep_aspect(c, dims, sizes, policy == 1));
  // PyTorch aligns the corners of the sizes that come out, and ONNX of the unrounded ones.
  if (c.from_pytorch && how.coordinates == Resizing::Coordinates::align_corners) scales.clear();
  for (std::size_t i = dims.size(); i-- > 0;) {
    x = resize(x, dims[i], sizes[i], scales.empty() ? std::nullopt : std::optional(scales[i]), how);
  }
  return x;
}

Results grid_sample(OnnxCall& c) {
  const auto number = [](std::size_t choice) { return Size(static_cast<std::int64_t>(choice)); };
  // Opset 20 renamed two of the modes.
  const std::size_t mode =
      c.choice("mode", {"linear", "nearest", "cubic", "bilinear", "nearest", "bicubic"}) % 3;
  return opaque(
      c.context, "aten::grid_sampler",
      {{"input", c.input(0)},
       {"grid", cast(c.input(1), c.input().dtype())},
       {"interpolation_mode", number(mode)},
       {"padding_mode", number(c.choice("padding_mode", {"zeros", "border", "reflection"}))},
       {"align_corners", c.flag("align_corners")}},
      {{0, 0, 0}});
}

Results non_max_suppression(OnnxCall& c) {
  const std::vector<Expr> halves = split(c.input(0), -1, {2, 2});
  const Expr corners = c.flag("center_point_box")
                           ? cat({halves[0] - halves[1] / 2.0, halves[0] + halves[1] / 2.0}, -1)
                           : cat({pointwise("minimum", halves), pointwise("maximum", halves)}, -1);
  Suppression how{.limit = c.has(2) ? fixed(c.context, c.context.size(c.input(2))) : 0};
  if (c.has(3)) how.overlap = c.context.number(c.input(3));
  if (c.has(4)) how.least_score = c.context.number(c.input(4));
  return stack(suppress(c.context, corners, c.input(1), how), 1);
}

}  // namespace

void add_onnx_windows(OnnxTable& t) {
  t.insert({{"Conv", convolution},
            {"ConvTranspose", transposed},
            {"MaxPool", max_pooling},
            {"LpPool", lp_pool},
            {"LRN", local_response},
            {"GridSample", grid_sample},
            {"NonMaxSuppression", non_max_suppression},
            {"Resize", resize_to},
            {"Upsample", resize_to}});
  t["AveragePool"] = [](OnnxCall& c) -> Results {
    return pool_sum(
        c.input(), pool_geometry(c),
        c.flag("count_include_pad") ? Divisor::elements_and_padding : Divisor::elements);
  };
  t["GlobalAveragePool"] = [](OnnxCall& c) -> Results { return mean(c.input(), spatial_dims(c)); };
  t["GlobalMaxPool"] = [](OnnxCall& c) -> Results {
    return pool_adaptive(c.input(), Shape(spatial_dims(c).size(), 1), true);
  };
  t["GlobalLpPool"] = [](OnnxCall& c) -> Results {
    return norm(c.input(), spatial_dims(c), static_cast<double>(c.integer("p", 2)));
  };
}

}  // namespace koila
