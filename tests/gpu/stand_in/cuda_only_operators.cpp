// CPU kernels for the ATen operators that the GPU's backend calls and that only CUDA has. They
// accept no more than CUDA's do in torch 2.10.

#include <ATen/core/Tensor.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/convolution.h>
#include <torch/library.h>

namespace koila::testing {
namespace {

using at::Tensor;

Tensor& widening_baddbmm(const Tensor& self, const Tensor& a, const Tensor& b, at::ScalarType type,
                         const at::Scalar& beta, const at::Scalar& alpha, Tensor& out) {
  // Torch 2.10 reads `out` in the place of `self`.
  TORCH_CHECK(self.data_ptr() == out.data_ptr() && type == at::kFloat && out.scalar_type() == type);
  TORCH_CHECK(a.scalar_type() == b.scalar_type() && a.element_size() == 2);
  return out.baddbmm_(a.to(type), b.to(type), beta, alpha);
}

Tensor& cudnn_convolution(const Tensor& x, const Tensor& weight, at::IntArrayRef padding,
                          at::IntArrayRef stride, at::IntArrayRef dilation, std::int64_t groups,
                          bool /*benchmark*/, bool /*deterministic*/, bool /*tf32*/, Tensor& out) {
  // ATen would copy operands that are not in the result's layout.
  const at::MemoryFormat layout = out.suggest_memory_format();
  TORCH_CHECK(out.is_contiguous(layout) && x.is_contiguous(layout) && weight.is_contiguous(layout));
  const Tensor result =
      at::convolution(x, weight, std::nullopt, stride, padding, dilation, /*transposed=*/false,
                      std::vector<std::int64_t>(stride.size()), groups);
  TORCH_CHECK(result.sizes() == out.sizes());
  return out.copy_(result);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CPU, library) {
  library.impl("baddbmm.dtype_out", widening_baddbmm);
  library.impl("cudnn_convolution.out", cudnn_convolution);
}

}  // namespace koila::testing
