// ATen's operators on images: convolutions, pooling, resizing and boxes.

#include "compiler/import/compose/windows.h"

#include <algorithm>
#include <array>

#include "compiler/import/compose/resize.h"
#include "compiler/import/context/suppression.h"
#include "compiler/import/torch/aten/call.h"

namespace koila {
namespace {

using R = AtenResult;

/// The 2 of "max_pool2d".
int spatial_rank(const std::string& op) { return op.at(op.find_first_of("123")) - '0'; }

/// One number stands for every dimension.
Ints for_each(AtenCall& c, std::string_view name, std::size_t count, const Ints& absent) {
  Ints values = c.integers(name);
  if (values.empty()) values = absent;
  if (values.size() == 1) values.resize(count, values[0]);
  return values;
}

/// These operators also take one sample with no batch dimension.
Expr batched(AtenCall& c, std::size_t count) {
  return c.x().rank() == static_cast<int>(count) + 1 ? unsqueeze(c.x(), 0) : c.x();
}

Expr unbatched(AtenCall& c, Expr y) { return y.rank() > c.x().rank() ? squeeze(y, 0) : y; }

Geometry geometry_of(AtenCall& c, const Ints& kernel, const Ints& usual_stride) {
  const std::size_t count = kernel.size();
  const bool is_named = c.get("padding").as<std::string>() != nullptr;
  const Ints padding = is_named ? Ints(count) : for_each(c, "padding", count, {0});
  Geometry geometry{kernel,
                    for_each(c, "stride", count, usual_stride),
                    for_each(c, "dilation", count, {1}),
                    padding,
                    padding,
                    c.flag("ceil_mode")};
  check_geometry(batched(c, count), geometry);
  if (is_named && c.text("padding", "") == "same") pad_same(batched(c, count), geometry, true);
  return geometry;
}

R convolution(AtenCall& c) {
  const Expr weight = c.tensor("weight");
  Geometry geometry = geometry_of(c, kernel_of(weight), {1});
  const std::size_t count = geometry.kernel.size();
  const Ints extra = for_each(c, "output_padding", count, {0});
  const bool transposed = c.flag("transposed", c.op.starts_with("conv_transpose"));
  if (extra.size() != count) fail("its output_padding does not suit ", c.x().type());
  for (std::size_t i = 0; transposed && i < count; ++i)
    geometry.after[i] = fixed(c.context, Size(geometry.after[i]) - extra[i]);
  check_geometry(batched(c, count), geometry);
  return unbatched(
      c, (transposed ? convolve_transposed : convolve)(
             batched(c, count), weight, c.optional("bias"), geometry, c.integer("groups", 1)));
}

R pooling(AtenCall& c) {
  const std::size_t count = spatial_rank(c.op);
  const Ints kernel = for_each(c, "kernel_size", count, {});
  const Geometry geometry = geometry_of(c, kernel, kernel);
  if (c.op.starts_with("avg")) {
    const Divisor divisor =
        c.flag("count_include_pad", true) ? Divisor::elements_and_padding : Divisor::elements;
    return unbatched(c, pool_sum(batched(c, count), geometry, divisor));
  }
  const auto [values, indices] = pool_max(batched(c, count), geometry);
  if (c.op.ends_with("indices")) return std::vector{unbatched(c, values), unbatched(c, indices)};
  return unbatched(c, values);
}

R adaptive(AtenCall& c) {
  Shape sizes = c.sizes("output_size");
  if (sizes.size() == 1) sizes.resize(spatial_rank(c.op), Size(sizes[0]));
  if (c.op.find("max") == std::string::npos) return pool_adaptive(c.x(), sizes, false);
  const auto [values, indices] = pool_adaptive_max(c.x(), sizes);
  return std::vector{values, indices};
}

Resizing resizing(AtenCall& c) {
  const auto says = [&](std::string_view word) { return c.op.find(word) != std::string::npos; };
  Resizing how;
  if (says("exact")) how.coordinates = Resizing::Coordinates::tf_half_pixel_for_nn;
  how.in_float32 = says("nearest");
  if (says("nearest")) return how;
  how.mode = says("cubic") ? Resizing::Mode::cubic : Resizing::Mode::linear;
  how.coordinates = c.flag("align_corners") ? Resizing::Coordinates::align_corners
                                            : Resizing::Coordinates::half_pixel;
  how.antialias = how.exclude_outside = says("_aa");
  if (how.antialias) how.cubic_a = -0.5;
  return how;
}

/// Where a scale such as 1.1 or 2.1 leaves a size as it is, or doubles it, some of PyTorch's
/// kernels forget the scale. Which ones do depends on the device and on the sizes.
bool may_forget_scale(Builder& builder, const Size& old_size, const Size& size, double scale) {
  return std::ranges::any_of(std::array{1, 2}, [&](int times) {
    const Size gap = size - old_size * times;
    if (scale == times) return false;
    return gap.constant() ? gap == 0
                          : scale > times && scale < times + 0.5 && builder.assume_equal(gap, 0);
  });
}

R upsample(AtenCall& c) {
  Expr x = c.x();
  const int count = spatial_rank(c.op);
  const Resizing how = resizing(c);
  if (how.antialias && c.flag("align_corners")) return import_opaque(c);
  const Shape sizes = c.sizes("output_size");
  std::vector<std::optional<double>> scales(count);
  for (int i = 0; i < count; ++i) {
    const std::string name = count == 1 ? "scales" : concat("scales_", "dhw"[3 - count + i]);
    if (c.has(name)) scales[i] = c.number(name);
  }
  if (c.has("scale_factors")) {
    scales.clear();
    for (const Expr factor : c.tensors(c.get("scale_factors")))
      scales.emplace_back(c.context.number(factor));
  }
  if (std::ssize(scales) != count || (std::ssize(sizes) != count && !c.has("scale_factors"))) {
    fail("its sizes do not suit ", x.type());
  }
  for (int i = count; i-- > 0;) {
    const int dim = wrap_dim(i - count, x.rank());
    const Size size =
        i < std::ssize(sizes) ? sizes[i] : scaled_size(c.context, x.size(dim), *scales[i]);
    const std::optional<double> scale = c.flag("align_corners") ? std::nullopt : scales[i];
    if (scale && may_forget_scale(c.context, x.size(dim), size, *scale))
      return import_opaque(c, {{0, 0}});
    x = resize(x, dim, size, scale, how);
  }
  return x;
}

}  // namespace

void add_aten_windows(AtenTable& t) {
  t.add(
      "convolution _convolution _convolution_mode conv1d conv2d conv3d conv_transpose1d "
      "conv_transpose2d conv_transpose3d",
      convolution);
  t.add(
      "max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices "
      "max_pool3d_with_indices "
      "avg_pool1d avg_pool2d avg_pool3d",
      pooling);
  t.add(
      "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d _adaptive_avg_pool2d "
      "_adaptive_avg_pool3d "
      "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d",
      adaptive);
  t.add(
      "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d "
      "_upsample_nearest_exact2d "
      "_upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d "
      "upsample_bicubic2d "
      "_upsample_bilinear2d_aa _upsample_bicubic2d_aa",
      upsample);
  t.add("grid_sampler grid_sampler_2d grid_sampler_3d",
        [](AtenCall& c) { return import_opaque(c, {{0, 0, 0}}); });
  t.add("torchvision::nms", [](AtenCall& c) -> R {
    return suppress(c.context, unsqueeze(c.x(), 0), regroup(c.tensor("scores"), 0, 0, {1, 1}),
                    {c.number("iou_threshold")})[2];
  });
}

}  // namespace koila
