// Matrix products and convolutions through ATen, which on a GPU means cuBLAS and cuDNN. They follow
// the host program's settings, such as TF32.

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/ConvUtils.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/cudnn_convolution.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <utility>

#include "runtime/cost/scratch_limits.h"
#include "runtime/kernels/cuda/gpu_backend.h"
#include "runtime/kernels/cuda_library.h"
#include "runtime/kernels/map.h"
#include "runtime/kernels/tensor_types.h"

namespace koila::gpu {
namespace {

using at::Tensor;

/// Keeps the caller's autocast from changing the types that the plan has chosen.
struct BelowAutocast {
  c10::impl::ExcludeDispatchKeyGuard autocast{c10::autocast_dispatch_keyset};
  at::AutoDispatchBelowADInplaceOrView autograd;
};

Tensor tensor_of(const Array& array, c10::Device device) {
  return at::for_blob(array.data, array.sizes)
      .strides(at::IntArrayRef(array.strides))
      .options(at::device(device).dtype(scalar_type_of(array.dtype)))
      .target_device(device)
      .make_tensor();
}

Array array_of(const Tensor& tensor) {
  return {.data = tensor.data_ptr(),
          .dtype = dtype_of(tensor.scalar_type()),
          .sizes = DimVector(tensor.sizes().begin(), tensor.sizes().end()),
          .strides = DimVector(tensor.strides().begin(), tensor.strides().end())};
}

/// Before sm_80, ATen refuses a float32 result from bfloat16 factors.
bool has_bfloat16(c10::Device device) {
  return !device.is_cuda() || KOILA_CUDA_IMPORT(compute_capability)(device.index()) >= 80;
}

bool allows_tf32(at::Float32Op op) {
  return at::globalContext().float32Precision(at::Float32Backend::CUDA, op) ==
         at::Float32Precision::TF32;
}

/// A convolution in ATen's terms. One dimension becomes two, since ATen has channels-last for two
/// and three alone.
class AtenConvolution {
 public:
  AtenConvolution(const Backend& backend, c10::Device device, const Convolution& conv)
      : backend_(backend), device_(device), conv_(conv) {
    if (conv.window.rank == 1) add_axis({});
    for (const WindowAxis& axis : std::span(conv.window.axes).first(conv.window.rank)) {
      add_axis(axis);
    }
  }

  /// ATen allocates most results itself, so the batch goes through in slabs of a bounded size.
  void run() const {
    const Array x = channels_last(conv_.x);
    const Array y = channels_last(conv_.y);
    const std::int64_t batch = conv_.window.batch;
    const std::int64_t sample_bytes = (x.strides[0] + y.strides[0]) * element_bytes(x.dtype);
    const std::int64_t most = std::max<std::int64_t>(kCudaSlabBytes / sample_bytes, 1);
    const std::int64_t slabs = (batch + most - 1) / most;
    const std::int64_t samples = (batch + slabs - 1) / slabs;
    const Tensor weight = aten_weight();
    for (std::int64_t first = 0; first < batch; first += samples) {
      const std::int64_t count = std::min(samples, batch - first);
      run_slab(tensor_of(narrow(x, 0, first, count), device_), weight,
               tensor_of(narrow(y, 0, first, count), device_), conv_.accumulate || first > 0);
    }
  }

 private:
  void add_axis(const WindowAxis& axis) {
    stride_.push_back(axis.stride);
    padding_.push_back(axis.padding);
    dilation_.push_back(axis.dilation);
    zeros_.push_back(0);
  }

  [[nodiscard]] DimVector aten_sizes(DimVector sizes) const {
    if (conv_.window.rank == 1) sizes.insert(sizes.begin() + 2, 1);
    return sizes;
  }

  /// ATen reads the layout from the strides, also from those of dimensions of size 1.
  [[nodiscard]] Array channels_last(Array array) const {
    array.strides = array.sizes = aten_sizes(array.sizes);
    std::int64_t stride = std::exchange(array.strides[1], 1);
    for (std::size_t dim = array.sizes.size() - 1; dim > 1; --dim) {
      stride *= std::exchange(array.strides[dim], stride);
    }
    array.strides[0] = stride;
    return array;
  }

  [[nodiscard]] Array plain_weight() const {
    return contiguous_array(conv_.weight.data, conv_.weight.dtype, aten_sizes(conv_.weight.sizes));
  }

  /// Only the forward form can write where it is told, and this input gradient is such a form.
  [[nodiscard]] bool runs_transposed() const {
    return conv_.part == ConvPart::input_grad && conv_.groups == 1 && is_pointwise(conv_.window) &&
           std::ranges::max(stride_) == 1;
  }

  [[nodiscard]] Tensor aten_weight() const {
    if (conv_.part == ConvPart::weight_grad) {
      Array unread = channels_last(conv_.weight);
      unread.dtype = conv_.x.dtype;
      return tensor_of(unread, device_);
    }
    const Tensor weight = tensor_of(plain_weight(), device_);
    return (runs_transposed() ? weight.transpose(0, 1) : weight)
        .contiguous(stride_.size() == 2 ? at::MemoryFormat::ChannelsLast
                                        : at::MemoryFormat::ChannelsLast3d);
  }

  void run_slab(const Tensor& x, const Tensor& weight, const Tensor& y, bool accumulate) const {
    if (conv_.part == ConvPart::forward) {
      forward(x, weight, y);
    } else if (runs_transposed()) {
      forward(y, weight, x);
    } else {
      const bool of_weight = conv_.part == ConvPart::weight_grad;
      const auto [dx, dw, db] = at::convolution_backward(
          y, x, weight, std::nullopt, stride_, padding_, dilation_,
          /*transposed=*/false, zeros_, conv_.groups, {!of_weight, of_weight, false});
      copy(backend_, of_weight ? plain_weight() : array_of(x), array_of(of_weight ? dw : dx),
           of_weight && accumulate ? Sink::sum_into : Sink::assign);
    }
  }

  [[nodiscard]] bool goes_to_cudnn(const Tensor& x, const Tensor& weight) const {
    const auto symbolic = [](const DimVector& dims) { return c10::fromIntArrayRefSlow(dims); };
    // cuDNN has no channels-last float64, so ATen must lay that out anew.
    return x.scalar_type() != at::kDouble &&
           at::native::select_conv_backend(x, weight, std::nullopt, symbolic(stride_),
                                           symbolic(padding_), symbolic(dilation_),
                                           /*transposed=*/false, symbolic(zeros_), conv_.groups,
                                           std::nullopt) == at::native::ConvBackend::Cudnn;
  }

  void forward(const Tensor& x, const Tensor& weight, Tensor y) const {
    if (goes_to_cudnn(x, weight)) {
      const at::Context& settings = at::globalContext();
      at::cudnn_convolution_out(y, x, weight, padding_, stride_, dilation_, conv_.groups,
                                settings.benchmarkCuDNN(),
                                settings.deterministicCuDNN() || settings.deterministicAlgorithms(),
                                allows_tf32(at::Float32Op::CONV));
    } else {
      const Tensor result = at::convolution(x, weight, std::nullopt, stride_, padding_, dilation_,
                                            /*transposed=*/false, zeros_, conv_.groups);
      copy(backend_, array_of(y), array_of(result));
    }
    if (conv_.bias) {
      DimVector sizes(y.dim(), 1);
      sizes[1] = y.size(1);
      copy(backend_, array_of(y), contiguous_array(conv_.bias->data, conv_.bias->dtype, sizes),
           Sink::sum_into);
    }
  }

  const Backend& backend_;
  c10::Device device_;
  const Convolution& conv_;
  DimVector stride_;
  DimVector padding_;
  DimVector dilation_;
  DimVector zeros_;
};

}  // namespace

void GpuBackend::multiply(const Product& product) const {
  const BelowAutocast guard;
  // One call covers the longest loop of the batch.
  Nest<3> calls = product.batch;
  const auto longest = std::ranges::max_element(calls.sizes) - calls.sizes.begin();
  const std::int64_t count = std::max<std::int64_t>(std::exchange(calls.sizes[longest], 1), 1);
  const bool widens = product.out.dtype != product.a.dtype;
  const std::optional<Array>& bias = product.bias;
  for (std::int64_t call = 0; call < calls.count / count; ++call) {
    const auto offsets = offsets_at(calls, call);
    const auto stack = [&](int i, const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
      return tensor_of(
          {.data = advance(matrix.data, matrix.dtype, offsets[i]),
           .dtype = matrix.dtype,
           .sizes = {count, rows, columns},
           .strides = {calls.strides[longest][i], matrix.transposed ? 1 : matrix.leading,
                       matrix.transposed ? matrix.leading : 1}},
          device_);
    };
    Tensor out = stack(0, product.out, product.m, product.n);
    const Tensor a = stack(1, product.a, product.m, product.k);
    const Tensor b = stack(2, product.b, product.k, product.n);
    if (bias && bias->dtype == product.a.dtype && count == 1 && !widens && !product.accumulate) {
      Tensor matrix = out[0];  // cuBLASLt adds the bias as it writes
      at::addmm_out(matrix,
                    tensor_of(contiguous_array(bias->data, bias->dtype, {product.n}), device_),
                    a[0], b[0]);
      continue;
    }
    if (bias) {
      copy(*this, array_of(out), contiguous_array(bias->data, bias->dtype, {1, 1, product.n}),
           product.accumulate ? Sink::sum_into : Sink::assign);
    }
    // A stack of one is a plain product to cuBLAS. It has to be a stack, because addmm.dtype of
    // torch 2.10 cannot add to float32.
    const int beta = product.accumulate || bias ? 1 : 0;
    if (widens && product.a.dtype == DType::bf16 && !has_bfloat16(device_)) {
      out.baddbmm_(a.to(at::kFloat), b.to(at::kFloat), beta, 1);
    } else if (widens) {
      at::baddbmm_out(out, out, a, b, at::kFloat, beta, 1);
    } else {
      out.baddbmm_(a, b, beta, 1);
    }
  }
}

bool GpuBackend::convolve(const Convolution& convolution) const {
  // As a product, a pointwise convolution needs no copy. But TF32 has a setting for each.
  const bool same_precision =
      convolution.x.dtype != DType::f32 ||
      allows_tf32(at::Float32Op::CONV) == allows_tf32(at::Float32Op::MATMUL);
  if (is_pointwise(convolution.window) && same_precision) return false;
  const BelowAutocast guard;
  AtenConvolution(*this, device_, convolution).run();
  return true;
}

}  // namespace koila::gpu
