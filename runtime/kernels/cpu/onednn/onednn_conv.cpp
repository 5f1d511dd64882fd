// Activations are used where they lie. The weight is repacked into scratch for each call.

#include <algorithm>
#include <array>
#include <string_view>

#include "runtime/kernels/cpu/forms.h"
#include "runtime/kernels/cpu/host.h"
#include "runtime/kernels/cpu/onednn/primitives.h"

namespace koila::cpu {
namespace {

using Description = dnnl::memory::desc;
using Sizes = dnnl::memory::dims;
using Tag = dnnl::memory::format_tag;

Sizes sizes_of(const DimVector& dims) { return {dims.begin(), dims.end()}; }

Description activation(const Array& array) {
  constexpr std::array kTags{Tag::nwc, Tag::nhwc, Tag::ndhwc};
  return {sizes_of(array.sizes), onednn::data_type(array.dtype), kTags[array.sizes.size() - 3]};
}

Description plain_weight(const Convolution& conv) {
  DimVector sizes = conv.weight.sizes;
  if (conv.groups > 1) {
    sizes[0] /= conv.groups;
    sizes.insert(sizes.begin(), conv.groups);
  }
  return {sizes_of(sizes), onednn::data_type(conv.weight.dtype),
          sizes_of(contiguous_array(nullptr, conv.weight.dtype, sizes).strides)};
}

dnnl::primitive_desc describe(const Convolution& conv) {
  Sizes stride;
  Sizes gaps;
  Sizes padding;
  for (const WindowAxis& axis : std::span(conv.window.axes).first(conv.window.rank)) {
    stride.push_back(axis.stride);
    gaps.push_back(axis.dilation - 1);
    padding.push_back(axis.padding);
  }
  constexpr auto kDirect = dnnl::algorithm::convolution_direct;
  const Description x = activation(conv.x);
  const Description y = activation(conv.y);
  const Sizes weight_sizes = plain_weight(conv).get_dims();
  const Description weight(weight_sizes, x.get_data_type(), Tag::any);
  const Description bias =
      conv.bias ? Description({conv.y.sizes[1]}, x.get_data_type(), Tag::a) : Description();
  const dnnl::primitive_attr attributes = onednn::attributes(false);
  dnnl::convolution_forward::primitive_desc forward(
      onednn::engine(), dnnl::prop_kind::forward_training, kDirect, x, weight, bias, y, stride,
      gaps, padding, padding, attributes);
  if (conv.part == ConvPart::forward) {
    return forward;
  }
  if (conv.part == ConvPart::input_grad) {
    return dnnl::convolution_backward_data::primitive_desc(onednn::engine(), kDirect, x, weight, y,
                                                           stride, gaps, padding, padding, forward,
                                                           attributes);
  }
  const Description gradient(weight_sizes, dnnl::memory::data_type::f32, Tag::any);
  return dnnl::convolution_backward_weights::primitive_desc(onednn::engine(), kDirect, x, gradient,
                                                            y, stride, gaps, padding, padding,
                                                            forward, attributes);
}

onednn::Prepared prepare(const Convolution& conv, const dnnl::primitive_desc& description) {
  if (conv.part == ConvPart::input_grad) {
    return onednn::prepare(description, {DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_SRC, DNNL_ARG_DIFF_DST});
  }
  if (conv.part == ConvPart::weight_grad) {
    return onednn::prepare(description, {DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_SRC, DNNL_ARG_DIFF_DST});
  }
  if (conv.bias) {
    return onednn::prepare(description,
                           {DNNL_ARG_WEIGHTS, DNNL_ARG_SRC, DNNL_ARG_DST, DNNL_ARG_BIAS});
  }
  return onednn::prepare(description, {DNNL_ARG_WEIGHTS, DNNL_ARG_SRC, DNNL_ARG_DST});
}

std::int64_t packed_bytes(const onednn::Recipe& recipe) {
  return onednn::rounded_bytes(recipe[0].arguments[0].second);
}

std::int64_t scratch_bytes(const onednn::Recipe& recipe) {
  return packed_bytes(recipe) + std::max(recipe[0].scratch_bytes, recipe[1].scratch_bytes);
}

/// oneDNN's "gemm:jit" forms make patches too, and may multiply them in its reference loops. With
/// groups, Koila's products are too small to be sure to do better.
bool patches_are_faster(const Convolution& conv, const dnnl::primitive_desc& description) {
  return conv.x.dtype == DType::f32 && conv.groups == 1 &&
         std::string_view(description.impl_info_str()).find("gemm:jit") != std::string_view::npos;
}

/// The convolution, and the copy between the plain and the packed weight.
onednn::Recipe make_recipe(const Convolution& conv) {
  const dnnl::primitive_desc description = describe(conv);
  if (!onednn::is_fast(description) || patches_are_faster(conv, description)) {
    return {};
  }
  onednn::Recipe recipe{prepare(conv, description)};
  const Description packed = recipe[0].arguments[0].second;
  const Description plain = plain_weight(conv);
  const bool unpacks = conv.part == ConvPart::weight_grad;
  recipe.push_back(onednn::prepare(
      dnnl::reorder::primitive_desc(onednn::engine(), unpacks ? packed : plain, onednn::engine(),
                                    unpacks ? plain : packed, onednn::attributes(conv.accumulate)),
      {DNNL_ARG_FROM, DNNL_ARG_TO}));
  return scratch_bytes(recipe) <= allowance_for(conv) ? recipe : onednn::Recipe{};
}

}  // namespace

bool onednn_convolve(const Convolution& conv) {
  if (conv.x.dtype == DType::f64) {
    return false;
  }
  std::vector<std::int64_t> key{static_cast<int>(conv.part),
                                static_cast<int>(conv.x.dtype),
                                static_cast<int>(conv.weight.dtype),
                                conv.window.rank,
                                conv.window.batch,
                                conv.x.sizes[1],
                                conv.y.sizes[1],
                                conv.groups,
                                conv.bias ? 1 : 0,
                                conv.accumulate ? 1 : 0};
  for (const WindowAxis& axis : conv.window.axes) {
    key.insert(key.end(), {axis.in, axis.kernel, axis.stride, axis.padding, axis.dilation});
  }
  const auto recipe = onednn::cached(std::move(key), [&] { return make_recipe(conv); });
  if (recipe->empty()) {
    return false;
  }
  const Scratch packed = allocate(scratch_bytes(*recipe));
  void* scratchpad = advance(packed.get(), DType::u8, packed_bytes(*recipe));
  onednn::Execution reorder(recipe->back(), scratchpad);
  if (conv.part != ConvPart::weight_grad) {
    reorder.run({conv.weight.data, packed.get()});
  }
  onednn::Execution(recipe->front(), scratchpad)
      .run({packed.get(), conv.x.data, conv.y.data, conv.bias ? conv.bias->data : nullptr});
  if (conv.part == ConvPart::weight_grad) {
    reorder.run({packed.get(), conv.weight.data});
  }
  return true;
}

}  // namespace koila::cpu
