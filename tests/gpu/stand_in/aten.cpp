// Gives ATen's operators a CUDA kernel that runs the CPU's. LibTorch's CUDA tensors, allocator,
// streams and autograd are the real ones.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

#include <algorithm>
#include <set>
#include <string>
#include <vector>

#include "tests/gpu/stand_in/streams.h"

namespace koila::stand_in {
namespace {

using c10::IValue;

at::Tensor seen_from_host(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cuda()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(),
                       at::TensorOptions(tensor.dtype()));
}

/// The value with each of its tensors changed.
template <class Change>
IValue changed(const IValue& value, const Change& change) {
  if (value.isTensor()) return change(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(changed(item, change));
  return list;
}

at::Tensor on_device(const at::Tensor& result) {
  if (!result.defined()) return result;
  const at::Tensor dense = result.is_non_overlapping_and_dense() ? result : result.contiguous();
  at::Tensor copy =
      at::empty_strided(dense.sizes(), dense.strides(), dense.options().device(at::kCUDA));
  run_now(c10::cuda::getCurrentCUDAStream(), [&] { seen_from_host(copy).copy_(dense); });
  return copy;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
}

/// One that converts nothing is a plain cudaMemcpyAsync in ATen, and is queued like that here.
bool copies_bytes(const std::vector<IValue>& arguments) {
  const at::Tensor& to = arguments[0].toTensor();
  const at::Tensor& from = arguments[1].toTensor();
  if (to.dtype() != from.dtype() || to.sizes() != from.sizes() || !to.is_contiguous() ||
      !from.is_contiguous())
    return false;
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  cudaMemcpyAsync(to.data_ptr(), from.data_ptr(), to.nbytes(), cudaMemcpyDefault, stream);
  if (to.device() != from.device() && !arguments[2].toBool()) stream.synchronize();
  return true;
}

void run_on_cpu(const c10::OperatorHandle& function, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = function.schema();
  const std::vector<IValue> arguments = torch::jit::pop(*stack, schema.arguments().size());
  if (schema.operator_name() == c10::OperatorName("aten::copy_", "") && copies_bytes(arguments)) {
    stack->push_back(arguments[0]);
    return;
  }
  // The CPU has only ATen's own CTC.
  if (schema.name() == "aten::_use_cudnn_ctc_loss" ||
      schema.name() == "aten::_use_miopen_ctc_loss") {
    stack->emplace_back(false);
    return;
  }
  std::vector<IValue> host;
  std::vector<std::pair<at::Tensor, at::Tensor>> sized_later;
  bool copies_to_host = false;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    host.push_back(changed(arguments[i], [&](const at::Tensor& tensor) {
      const bool written = is_written(schema.arguments()[i]) && tensor.defined();
      copies_to_host = copies_to_host || (written && tensor.is_cpu());
      if (!written || tensor.numel() > 0) return seen_from_host(tensor);
      return sized_later.emplace_back(tensor, seen_from_host(tensor).clone()).second;
    }));
    if (host.back().isDevice()) host.back() = c10::Device(c10::kCPU);
  }
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  run_now(stream,
          [&] { function.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &host); });
  if (copies_to_host || schema.name() == "aten::_local_scalar_dense") stream.synchronize();

  for (const auto& [tensor, result] : sized_later) {
    if (result.numel() > 0) tensor.resize_(result.sizes()).copy_(result);
  }
  for (std::size_t i = 0; i < host.size(); ++i) {
    const c10::Argument& result = schema.returns()[i];
    const auto source = std::ranges::find_if(schema.arguments(), [&](const c10::Argument& one) {
      return is_written(result) && is_written(one) && *one.alias_info() == *result.alias_info();
    });
    stack->push_back(source == schema.arguments().end()
                         ? changed(host[i], on_device)
                         : arguments[source - schema.arguments().begin()]);
  }
}

/// All but those whose CUDA kernels only allocate, or make a view.
bool computes(const c10::OperatorHandle& function) {
  static const std::set<std::string> kOthers{"aten::empty",     "aten::empty_strided",
                                             "aten::resize_",   "aten::set_",
                                             "aten::is_set_to", "aten::record_stream"};
  const c10::FunctionSchema& schema = function.schema();
  const bool views = std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !is_written(result);
  });
  // These two are composite, and on CUDA end in kernels that the CPU lacks.
  return schema.name() == "aten::copy_" || schema.name() == "aten::convolution" ||
         (schema.name().starts_with("aten::") && !kOthers.contains(schema.name()) && !views &&
          function.hasKernelForDispatchKey(c10::DispatchKey::CUDA));
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

[[gnu::constructor]] void replace_kernels() {
  Silence silence;  // about replaced kernels
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto function = c10::Dispatcher::singleton().findSchema(name);
    if (!function || !computes(*function)) continue;
    library->impl(c10::toString(name).c_str(),
                  torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

}  // namespace
}  // namespace koila::stand_in
