// A convolution goes to the device's backend if that has a form for it. Otherwise it is a matrix
// product with the input itself or, on the CPU, with a bounded number of its patches at a time.

#include <algorithm>

#include "runtime/cost/scratch_limits.h"
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/map.h"

namespace koila {
namespace {

void check(const Convolution& conv) {
  const Array& weight = conv.weight;
  require(conv.groups >= 1 && conv.x.sizes[1] % conv.groups == 0 &&
              conv.y.sizes[1] % conv.groups == 0 && weight.sizes[0] == conv.y.sizes[1] &&
              weight.sizes[1] == conv.x.sizes[1] / conv.groups &&
              (conv.part == ConvPart::weight_grad ? accumulates(weight.dtype, conv.x.dtype)
                                                  : weight.dtype == conv.x.dtype),
          "conv cannot turn ", conv.x, " into ", conv.y, " with the weight ", weight, " in ",
          conv.groups, " groups");
  require(is_contiguous(weight), "conv needs a contiguous weight");
  if (conv.bias) {
    require(conv.bias->sizes == DimVector{weight.sizes[0]} && conv.bias->dtype == weight.dtype &&
                is_contiguous(*conv.bias),
            "conv cannot add the bias ", *conv.bias, " to ", conv.y);
  }
}

/// A dense [rows, groups * width] as [groups, rows, width].
Array by_group(void* data, DType dtype, std::int64_t rows, std::int64_t columns,
               std::int64_t groups) {
  const std::int64_t width = columns / groups;
  return {
      .data = data, .dtype = dtype, .sizes = {groups, rows, width}, .strides = {width, columns, 1}};
}

Array outputs_of(const Convolution& conv) {
  return by_group(conv.y.data, conv.y.dtype, conv.window.batch * conv.window.out, conv.y.sizes[1],
                  conv.groups);
}

void fill_with_bias(const Backend& backend, const Convolution& conv, const Array& y) {
  if (conv.bias) {
    copy(backend, y, by_group(conv.bias->data, conv.bias->dtype, 1, conv.y.sizes[1], conv.groups));
  } else {
    fill(backend, y, 0);
  }
}

/// Does the part for some output positions. For the input's gradient, it writes the patches.
void multiply(const Backend& backend, const Convolution& conv, const Array& patches, const Array& y,
              bool accumulate) {
  const Array weight = contiguous_array(conv.weight.data, conv.weight.dtype,
                                        {conv.groups, y.sizes[2], patches.sizes[2]});
  if (conv.part == ConvPart::input_grad) {
    matmul(backend, patches, y, weight, std::nullopt, false);
  } else if (conv.part == ConvPart::weight_grad) {
    matmul(backend, weight, transposed(y), patches, std::nullopt, accumulate);
  } else if (conv.bias && conv.groups > 1) {
    fill_with_bias(backend, conv, y);
    matmul(backend, y, patches, transposed(weight), std::nullopt, true);
  } else {
    matmul(backend, y, patches, transposed(weight), conv.bias, false);
  }
}

void fold(const Backend& backend, const Sliding& sliding, std::int64_t first, std::int64_t count) {
  // Whole slabs of the first axis are a simple cover of what these outputs read.
  const SlidingWindow& window = sliding.window;
  const WindowAxis& axis = window.axes[0];
  const auto slab_at = [&](std::int64_t output, std::int64_t reach) {
    const std::int64_t slab = ((output % window.out) / (window.out / axis.out) * axis.stride);
    return (output / window.out * window.in) +
           (std::clamp<std::int64_t>(slab - axis.padding + reach, 0, axis.in) * window.in /
            axis.in);
  };
  const std::int64_t begin = slab_at(first, 0);
  const std::int64_t end = slab_at(first + count - 1, ((axis.kernel - 1) * axis.dilation) + 1);
  if (begin < end) {
    backend.launch(Fold{sliding, first, count, begin},
                   {.along = end - begin, .inner = sliding.channels, .cost = window.taps});
  }
}

void convolve_patches(const Backend& backend, const Convolution& conv) {
  const bool folds = conv.part == ConvPart::input_grad;
  const DType dtype = folds ? compute_type(conv.x.dtype) : conv.x.dtype;
  const Array y = outputs_of(conv);
  const std::int64_t width = conv.x.sizes[1] * conv.window.taps;
  const std::int64_t patch_bytes = width * element_bytes(dtype);
  const std::int64_t most =
      std::min(y.sizes[1], std::max(kCpuPatchBytes / patch_bytes, kMinPatches));
  const Scratch patches = backend.allocate(most * patch_bytes);
  const Sliding sliding{.window = conv.window,
                        .channels = conv.x.sizes[1],
                        .dtype = conv.x.dtype,
                        .source = folds ? patches.get() : conv.x.data,
                        .target = folds ? conv.x.data : patches.get()};
  if (folds) {
    fill(backend, conv.x, 0);
  }
  for (std::int64_t first = 0; first < y.sizes[1]; first += most) {
    const std::int64_t count = std::min(most, y.sizes[1] - first);
    if (!folds) {
      backend.launch(Unfold{sliding, first},
                     {.along = count, .inner = sliding.channels, .cost = conv.window.taps});
    }
    multiply(backend, conv, by_group(patches.get(), dtype, count, width, conv.groups),
             narrow(y, 1, first, count), conv.accumulate || first > 0);
    if (folds) {
      fold(backend, sliding, first, count);
    }
  }
}

void convolve_nothing(const Backend& backend, const Convolution& conv) {
  if (conv.part == ConvPart::forward) {
    fill_with_bias(backend, conv, outputs_of(conv));
  } else if (!conv.accumulate) {
    fill(backend, conv.part == ConvPart::input_grad ? conv.x : conv.weight, 0);
  }
}

}  // namespace

void convolve(const Backend& backend, Convolution convolution, WindowOptions options) {
  const Convolution& conv = convolution;
  require(conv.weight.sizes.size() > 2, "conv's weight ", conv.weight, " has no kernel");
  options.kernel = std::span(conv.weight.sizes).subspan(2);
  convolution.window = window_between("conv", conv.x, conv.y, options, /*may_overhang=*/false);
  check(conv);
  if (element_count(conv.x.sizes) == 0 || element_count(conv.y.sizes) == 0) {
    convolve_nothing(backend, conv);
    return;
  }
  if (backend.convolve(conv)) return;
  if (is_pointwise(conv.window)) {
    const Array y = outputs_of(conv);
    multiply(backend, conv,
             by_group(conv.x.data, conv.x.dtype, y.sizes[1], conv.x.sizes[1], conv.groups), y,
             conv.accumulate);
  } else {
    convolve_patches(backend, conv);
  }
}

}  // namespace koila
