// Registers the kernels with LibTorch's dispatcher, as koila::NAME.

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <atomic>
#include <optional>

#include "runtime/kernels/cuda_library.h"
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/map.h"
#include "runtime/kernels/masked_matmul.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/plan/machine.h"

namespace koila {
namespace {

using at::IntArrayRef;
using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

std::atomic<const Backend*> substitute = nullptr;

/// One call of a kernel. It makes the first tensor's device current, and holds the others to it.
class Launch {
 public:
  explicit Launch(const Tensor& first) : device_(first.device()) {
    if (!device_.is_cpu()) {
      guard_.reset_device(device_);
    }
  }

  [[nodiscard]] const Backend& backend() const {
    if (device_.is_cuda()) return KOILA_CUDA_IMPORT(cuda_backend)();
    require(device_.is_cpu(), "Koila has no kernels for ", device_);
    if (const Backend* other = substitute.load()) return *other;
    static const bool kPortable = this_machine(/*cuda=*/false).portable;
    return cpu_backend(!kPortable);
  }

  Array operator()(const Tensor& tensor) const {
    require(tensor.defined() && tensor.layout() == at::kStrided && tensor.device() == device_,
            "a kernel's tensors must all be dense and on ", device_);
    return {.data = tensor.data_ptr(),
            .dtype = dtype_of(tensor.scalar_type()),
            .sizes = DimVector(tensor.sizes().begin(), tensor.sizes().end()),
            .strides = DimVector(tensor.strides().begin(), tensor.strides().end())};
  }

  std::optional<Array> operator()(const MaybeTensor& tensor) const {
    return tensor && tensor->defined() ? std::optional((*this)(*tensor)) : std::nullopt;
  }

  c10::SmallVector<Array, 8> operator()(at::TensorList tensors) const {
    c10::SmallVector<Array, 8> arrays;
    for (const Tensor& tensor : tensors) {
      arrays.push_back((*this)(tensor));
    }
    return arrays;
  }

  template <class Plain>
    requires std::is_arithmetic_v<Plain>
  Plain operator()(Plain value) const {
    return value;
  }

 private:
  at::Device device_;
  c10::OptionalDeviceGuard guard_;
};

template <class T>
struct Boxed {
  using Type = T;
};
template <>
struct Boxed<const Array&> {
  using Type = const Tensor&;
};
template <>
struct Boxed<const std::optional<Array>&> {
  using Type = const MaybeTensor&;
};

/// The form on tensors of a kernel that takes only arrays and numbers.
template <auto Kernel>
struct OnTensors;
template <class... Rest, void (*Kernel)(const Backend&, const Array&, Rest...)>
struct OnTensors<Kernel> {
  static void call(const Tensor& first, typename Boxed<Rest>::Type... rest) {
    const Launch on(first);
    Kernel(on.backend(), on(first), on(rest)...);
  }
};

void map_tensors(at::TensorList outputs, at::TensorList inputs, IntArrayRef shape,
                 at::ScalarType compute, IntArrayRef code, at::ArrayRef<at::Scalar> scalars,
                 IntArrayRef sinks) {
  require(!outputs.empty(), "map needs an output");
  c10::SmallVector<MapConstant, 16> constants;
  for (const at::Scalar& scalar : scalars) {
    const double real = scalar.toDouble();
    constants.push_back(
        {.real = real, .integer = scalar.isFloatingPoint() ? to_integer(real) : scalar.toLong()});
  }
  const Launch on(outputs[0]);
  map(on.backend(), {.outputs = on(outputs),
                     .inputs = on(inputs),
                     .shape = DimVector(shape.begin(), shape.end()),
                     .compute = dtype_of(compute),
                     .code = code,
                     .constants = constants,
                     .sinks = sinks});
}

/// The host launches each group's product, so it waits for `groups`.
template <auto Kernel>
void grouped(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& groups,
             bool accumulate) {
  const Launch on(out);
  require(groups.scalar_type() == at::kLong && groups.dim() == 1 && groups.is_contiguous(),
          "a grouped product needs a contiguous i64 vector of groups, not ", on(groups));
  const Tensor on_host = groups.cpu();
  Kernel(on.backend(), on(out), on(a), on(b),
         std::span(on_host.const_data_ptr<std::int64_t>(), on_host.numel()), accumulate);
}

/// The host launches the products, so it waits for `mask`, unless that `repeats` the last call's.
/// Another step may have run on this thread meanwhile, but not with a mask at the same address.
void masked(const Tensor& out, const Tensor& a, const Tensor& b, const MaybeTensor& bias,
            const Tensor& mask, bool repeats, bool summed, bool accumulate) {
  thread_local const void* address = nullptr;
  thread_local LiveRows live;
  const Launch on(out);
  const Array given = on(mask);
  require(given.dtype == DType::boolean && given.sizes.size() == 1 && is_contiguous(given),
          "a masked product needs a contiguous vector of booleans, not ", given);
  if (!repeats || address != given.data || live.size != mask.numel()) {
    const Tensor on_host = mask.cpu();
    live = LiveRows(std::span(static_cast<const std::uint8_t*>(on_host.const_data_ptr()),
                              static_cast<std::size_t>(mask.numel())));
    address = given.data;
  }
  Tensor positions;
  masked_matmul(
      on.backend(), {on(out), on(a), on(b), on(bias), given, summed, accumulate, out.is_cuda()},
      live, [&](std::vector<std::int64_t>& rows) {
        positions = at::from_blob(rows.data(), {std::ssize(rows), 1}, at::kLong).to(out.device());
        return on(positions);
      });
}

void conv(const Tensor& out, const Tensor& x, const Tensor& weight, const MaybeTensor& bias,
          IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation, std::int64_t groups) {
  const Launch on(out);
  convolve(on.backend(),
           {.x = on(x), .weight = on(weight), .y = on(out), .bias = on(bias), .groups = groups},
           {.stride = stride, .padding = padding, .dilation = dilation});
}

void conv_input_grad(const Tensor& dx, const Tensor& dy, const Tensor& weight, IntArrayRef stride,
                     IntArrayRef padding, IntArrayRef dilation, std::int64_t groups) {
  const Launch on(dx);
  convolve(on.backend(),
           {.part = ConvPart::input_grad,
            .x = on(dx),
            .weight = on(weight),
            .y = on(dy),
            .groups = groups},
           {.stride = stride, .padding = padding, .dilation = dilation});
}

void conv_weight_grad(const Tensor& dw, const Tensor& x, const Tensor& dy, IntArrayRef stride,
                      IntArrayRef padding, IntArrayRef dilation, std::int64_t groups,
                      bool accumulate) {
  const Launch on(dw);
  convolve(on.backend(),
           {.part = ConvPart::weight_grad,
            .x = on(x),
            .weight = on(dw),
            .y = on(dy),
            .groups = groups,
            .accumulate = accumulate},
           {.stride = stride, .padding = padding, .dilation = dilation});
}

void max_pool_tensors(const Tensor& out, const Tensor& indices, const Tensor& x, IntArrayRef kernel,
                      IntArrayRef stride, IntArrayRef padding, IntArrayRef dilation) {
  const Launch on(out);
  max_pool(on.backend(), on(out), on(indices), on(x),
           {.kernel = kernel, .stride = stride, .padding = padding, .dilation = dilation});
}

template <bool Gradient>
void avg_pool_tensors(const Tensor& target, const Tensor& source, IntArrayRef kernel,
                      IntArrayRef stride, IntArrayRef padding, bool count_padding) {
  const Launch on(target);
  avg_pool(on.backend(), on(Gradient ? target : source), on(Gradient ? source : target),
           {.kernel = kernel, .stride = stride, .padding = padding}, count_padding, Gradient);
}

}  // namespace

void substitute_cpu_backend(const Backend* backend) { substitute = backend; }

TORCH_LIBRARY(koila, library) {
  const auto define = [&](const char* schema, auto function) {
    library.def(schema, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function));
  };
  define(
      "map(Tensor(a!)[] outputs, Tensor[] inputs, int[] shape, ScalarType compute, int[] code, "
      "Scalar[] constants, int[] sinks) -> ()",
      map_tensors);
  define("matmul(Tensor(a!) out, Tensor a, Tensor b, Tensor? bias, bool accumulate) -> ()",
         OnTensors<matmul>::call);
  define(
      "masked_matmul(Tensor(a!) out, Tensor a, Tensor b, Tensor? bias, Tensor mask, bool repeats, "
      "bool summed, bool accumulate) -> ()",
      masked);
  define("grouped_matmul(Tensor(a!) out, Tensor a, Tensor b, Tensor groups, bool accumulate) -> ()",
         grouped<grouped_matmul>);
  define("grouped_outer(Tensor(a!) out, Tensor a, Tensor b, Tensor groups, bool accumulate) -> ()",
         grouped<grouped_outer>);
  define(
      "conv(Tensor(a!) out, Tensor x, Tensor weight, Tensor? bias, int[] stride, int[] padding, "
      "int[] dilation, int groups) -> ()",
      conv);
  define(
      "conv_input_grad(Tensor(a!) dx, Tensor dy, Tensor weight, int[] stride, int[] padding, "
      "int[] dilation, int groups) -> ()",
      conv_input_grad);
  define(
      "conv_weight_grad(Tensor(a!) dw, Tensor x, Tensor dy, int[] stride, int[] padding, "
      "int[] dilation, int groups, bool accumulate) -> ()",
      conv_weight_grad);
  define("take(Tensor(a!) out, Tensor x, int dim, Tensor index, Tensor? weight) -> ()",
         OnTensors<take>::call);
  define(
      "put(Tensor(a!) out, Tensor g, int dim, Tensor index, Tensor? weight, bool accumulate) -> ()",
      OnTensors<put>::call);
  define("gather(Tensor(a!) out, Tensor x, int dim, Tensor index) -> ()", OnTensors<gather>::call);
  define("scatter_add(Tensor(a!) out, int dim, Tensor index, Tensor source) -> ()",
         OnTensors<scatter_add>::call);
  define("scatter_sum(Tensor(a!) out, int dim, Tensor index, Tensor source, bool accumulate) -> ()",
         OnTensors<scatter_sum>::call);
  define("moments(Tensor(a!) mean, Tensor(b!) variance, Tensor x) -> ()", OnTensors<moments>::call);
  define(
      "merge_moments(Tensor(a!) mean, Tensor(b!) variance, Tensor part_mean, "
      "Tensor part_variance, int seen, int added) -> ()",
      OnTensors<merge_moments>::call);
  define("softmax(Tensor(a!) out, Tensor x, bool zero_masked) -> ()", OnTensors<softmax>::call);
  define("topk(Tensor(a!) values, Tensor(b!) indices, Tensor x, bool largest) -> ()",
         OnTensors<topk>::call);
  define(
      "merge_topk(Tensor(a!) values, Tensor(b!) indices, Tensor part_values, "
      "Tensor part_indices, int seen, bool largest) -> ()",
      OnTensors<merge_topk>::call);
  define("uniform(Tensor(a!) out, Tensor seed, Tensor rows, Tensor columns, int stream) -> ()",
         OnTensors<uniform>::call);
  define(
      "max_pool(Tensor(a!) out, Tensor(b!) indices, Tensor x, int[] kernel, int[] stride, "
      "int[] padding, int[] dilation) -> ()",
      max_pool_tensors);
  define("max_pool_grad(Tensor(a!) dx, Tensor dy, Tensor indices) -> ()",
         OnTensors<max_pool_grad>::call);
  define(
      "avg_pool(Tensor(a!) out, Tensor x, int[] kernel, int[] stride, int[] padding, "
      "bool count_padding) -> ()",
      avg_pool_tensors<false>);
  define(
      "avg_pool_grad(Tensor(a!) dx, Tensor dy, int[] kernel, int[] stride, int[] padding, "
      "bool count_padding) -> ()",
      avg_pool_tensors<true>);
}

}  // namespace koila
