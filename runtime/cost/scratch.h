#pragma once

// Upper bounds on the bytes that a koila:: kernel holds beside its arguments. They are sizes over
// threads_symbol(), portable_symbol() and cuda_symbol(). Kernels not named here take none.

#include <cstdint>

#include "runtime/shape/dtype.h"
#include "runtime/shape/size.h"

namespace koila {

/// `dtype` is that of the factors, `out` is [batch..., m, n], and k is the length of the sums.
Size matmul_scratch(DType dtype, const Shape& out, const Size& k);

enum class ConvPart : std::uint8_t { forward, input_grad, weight_grad };

/// Whatever the part, x and y are the forward input and output, as [N, C, spatial...].
Size conv_scratch(ConvPart part, DType dtype, const Shape& x, const Shape& weight, const Shape& y,
                  std::int64_t groups);

/// `reduced_outputs` are the shapes of the outputs whose sink is not `assign`.
Size map_scratch(const Shape& shape, const std::vector<Shape>& reduced_outputs);

Size moments_scratch(const Shape& x, const Shape& mean);

/// The parts of those bounds that oneDNN and the other fast forms may use. The kernels hold it to
/// them.
Size onednn_matmul_scratch(const Shape& out, const Size& k);
Size fast_conv_scratch(ConvPart part, DType dtype, const Shape& weight, const Shape& y);

}  // namespace koila
