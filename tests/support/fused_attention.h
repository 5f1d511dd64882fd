#pragma once

// CPU kernels for ATen's fused attention, which has them only for GPUs. They demand the layouts and
// types that the real ones do, and return their results in the same shapes.

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <cmath>
#include <map>
#include <string>

namespace koila::testing {

/// How often each has been called, by its name.
inline std::map<std::string, int> fused_calls;

/// A boxed call, whose arguments are found by name, since releases of torch add to them.
class FusedCall {
 public:
  FusedCall(const c10::OperatorHandle& function, torch::jit::Stack& stack)
      : schema_(function.schema()),
        arguments_(torch::jit::pop(stack, schema_.arguments().size())),
        flash_(schema_.name().starts_with("aten::_flash")),
        query_(by_head("query")),
        key_(by_head("key")),
        value_(by_head("value")) {
    ++fused_calls[schema_.name()];
    TORCH_CHECK(get("dropout_p").toDouble() == 0 && key_.size(2) > 0 && query_.size(2) > 0);
    TORCH_CHECK(flash_ ? query_.size(1) % key_.size(1) == 0 : query_.size(1) == key_.size(1));
    TORCH_CHECK(!flash_ || (get("query").toTensor().element_size() == 2 &&
                            key_.size(3) == value_.size(3) && key_.size(3) <= 256));
    key_ = key_.repeat_interleave(query_.size(1) / key_.size(1), 1);
    value_ = value_.repeat_interleave(query_.size(1) / value_.size(1), 1);
  }

  void forward(torch::jit::Stack& stack) const {
    const at::Tensor all = scores();
    const at::Tensor log_sum = all.logsumexp(-1).nan_to_num(NAN, 0, 0);
    const std::int64_t padding = flash_ ? 0 : -query_.size(2) & 31;
    const at::Tensor unused = at::empty({0});
    torch::jit::push(stack, by_position((all - log_sum.unsqueeze(-1)).exp().matmul(value_)),
                     at::constant_pad_nd(log_sum, {0, padding}, HUGE_VAL), unused, unused);
    flash_ ? torch::jit::push(stack, unused) : torch::jit::push(stack, 0, 0);
  }

  void backward(torch::jit::Stack& stack) const {
    const at::Tensor log_sum = get("logsumexp").toTensor();
    const std::int64_t queries = query_.size(2);
    TORCH_CHECK(log_sum.is_contiguous() && log_sum.scalar_type() == at::kFloat &&
                log_sum.size(2) == (flash_ ? queries : (queries + 31) / 32 * 32));
    TORCH_CHECK(flash_ || get("out").toTensor().is_contiguous());
    const at::Tensor given = by_head(flash_ ? "grad_out" : "grad_out_");
    const at::Tensor weights = (scores() - log_sum.narrow(2, 0, queries).unsqueeze(-1)).exp();
    const at::Tensor slopes = weights * get("scale").toDouble() *
                              (given.matmul(value_.mT()) - (given * by_head("out")).sum(-1, true));
    const auto shared = [&](const at::Tensor& x) {
      return by_position(x.unflatten(1, {get("key").toTensor().size(2), -1}).sum(2));
    };
    torch::jit::push(stack, by_position(slopes.matmul(key_)), shared(slopes.mT().matmul(query_)),
                     shared(weights.mT().matmul(given)));
    if (!flash_) torch::jit::push(stack, at::Tensor());
  }

 private:
  [[nodiscard]] const c10::IValue& get(const char* name) const {
    return arguments_[schema_.argumentIndexWithName(name).value()];
  }

  [[nodiscard]] at::Tensor aligned(const char* name) const {
    const at::Tensor x = get(name).toTensor();
    TORCH_CHECK(x.dim() == 4 && x.dtype() == get("query").toTensor().dtype(), name);
    TORCH_CHECK(x.size(3) == 1 || x.stride(3) == 1, name);
    TORCH_CHECK(reinterpret_cast<std::uintptr_t>(x.data_ptr()) % 16 == 0, name);
    for (int d = 0; d < 3; ++d)
      TORCH_CHECK(x.size(d) == 1 || x.stride(d) * x.element_size() % 16 == 0, name);
    return x.to(at::kFloat);
  }

  [[nodiscard]] at::Tensor by_head(const char* name) const { return aligned(name).transpose(1, 2); }
  [[nodiscard]] at::Tensor by_position(const at::Tensor& x) const {
    return x.transpose(1, 2).to(get("query").toTensor().dtype()).contiguous();
  }

  [[nodiscard]] at::Tensor scores() const {
    at::Tensor all = query_.matmul(key_.mT()) * get("scale").toDouble();
    if (!flash_ && !get("bias").isNone()) {
      TORCH_CHECK(get("bias").toTensor().sizes() == all.sizes());
      all = all + aligned("bias");
    }
    const std::int64_t corner =
        flash_ ? (get("is_causal").toBool() ? 2 : 0) : get("custom_mask_type").toInt();
    if (corner == 0) return all;
    const std::int64_t offset = corner == 2 ? all.size(3) - all.size(2) : 0;
    return all.masked_fill(at::ones_like(all, at::kBool).triu(offset + 1), -HUGE_VAL);
  }

  const c10::FunctionSchema& schema_;
  std::vector<c10::IValue> arguments_;
  bool flash_;
  at::Tensor query_;
  at::Tensor key_;
  at::Tensor value_;
};

inline void run_fused(const c10::OperatorHandle& function, torch::jit::Stack* stack) {
  const FusedCall call(function, *stack);
  function.schema().name().ends_with("forward") ? call.forward(*stack) : call.backward(*stack);
}

/// For the rest of the process.
inline void register_fused_attention() {
  static torch::Library library(torch::Library::IMPL, "aten", c10::DispatchKey::CPU, __FILE__,
                                __LINE__);
  for (const char* name :
       {"aten::_flash_attention_forward", "aten::_flash_attention_backward",
        "aten::_efficient_attention_forward", "aten::_efficient_attention_backward"}) {
    if (!c10::Dispatcher::singleton().findSchemaOrThrow(name, "").hasKernelForDispatchKey(
            c10::DispatchKey::CPU)) {
      library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_fused>());
    }
  }
}

}  // namespace koila::testing
