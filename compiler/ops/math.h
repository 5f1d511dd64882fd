#pragma once

// Functions that append operators. Operands of a pointwise function broadcast as in NumPy, and
// share one element type: nothing is promoted.

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "compiler/ir/builder.h"

namespace koila {

using Dims = std::vector<int>;

// Sources. `full` takes no memory, and `arange` is 0, 1, ... as i64.
Expr full(Builder& builder, const Shape& shape, DType dtype, const Scalar& value);
Expr scalar_like(Expr x, const Scalar& value);
Expr zeros_like(Expr x);
Expr arange(Builder& builder, const Size& count);
/// A boolean scalar, which is decided when the step runs.
Expr is_positive(Builder& builder, const Size& size);
/// Uniform in [0, 1), as f32: a function of the seed, the step, the node and the element's index.
Expr uniform(Builder& builder, const Shape& shape);

// Pointwise. `name` is one of Opcode's, such as "erf", "maximum" or "logical_and".
Expr pointwise(std::string_view name, const std::vector<Expr>& operands);
Expr cast(Expr x, DType dtype);
/// In the type that sums of it are taken in.
Expr widened(Expr x);
Expr detach(Expr x);
Expr where(Expr condition, Expr a, Expr b);
Expr exp(Expr x);
Expr log(Expr x);
Expr sqrt(Expr x);
Expr rsqrt(Expr x);
Expr eq(Expr a, Expr b);
Expr lt(Expr a, Expr b);
Expr le(Expr a, Expr b);
Expr operator-(Expr x);
Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator*(Expr a, Expr b);
Expr operator/(Expr a, Expr b);
Expr operator+(Expr a, double b);
Expr operator-(Expr a, double b);
Expr operator*(Expr a, double b);
Expr operator/(Expr a, double b);
Expr operator-(double a, Expr b);
Expr operator/(double a, Expr b);

// Views. Shapes are explicit: no -1 and no 0 that means "keep".
Expr reshape(Expr x, const Shape& shape);
Expr permute(Expr x, const Dims& dims);
Expr transpose(Expr x, int a, int b);
Expr expand(Expr x, const Shape& shape);
Expr narrow(Expr x, int dim, const Size& start, const Size& length);
std::vector<Expr> split(Expr x, int dim, const Shape& lengths);
Expr unsqueeze(Expr x, int dim);
Expr squeeze(Expr x, int dim);
/// Adds leading dimensions of size 1.
Expr with_rank(Expr x, int rank);

// Moving elements. An index is i64, and one outside [0, size) is an error when the step runs.
Expr cat(const std::vector<Expr>& parts, int dim);
/// Constant padding. Amounts are not negative.
Expr pad(Expr x, int dim, const Size& before, const Size& after, double value = 0);
/// result[.., p, ..] = x[.., p + offset, ..], or `border` where x has no such element. It pads and
/// crops as a window does, so that spatial tiles pass through it.
Expr slide(Expr x, int dim, std::int64_t offset, const Size& length, double border);
/// A promise about an index, which lets spatial tiles pass: the j-th run of `spread` positions
/// reads only the j-th run of `stride` elements, and up to `reach` elements on either side.
struct Nearby {
  std::int64_t stride = 1;
  std::int64_t spread = 1;
  std::int64_t reach = 0;
};
/// x's dimension `dim` is replaced by the index's shape, which may have any rank.
Expr take(Expr x, int dim, Expr index, const std::optional<Nearby>& nearby = {});
/// result[.., p, ..] = sum over t of weight[p, t] * x[.., index[p, t], ..]: resizing along `dim`.
Expr resample(Expr x, int dim, Expr index, Expr weight, const std::optional<Nearby>& nearby = {});
/// The nearest index in [0, size).
Expr clamp_index(Expr index, const Size& size);
/// As in ATen. `index` has x's sizes in every dimension but `dim`.
Expr gather(Expr x, int dim, Expr index);
/// x, with each element of `source` added where `gather` would have read it.
Expr scatter_add(Expr x, int dim, Expr index, Expr source);

// Reductions keep their dimensions, at size 1. With no dims they reduce nothing.
Expr sum(Expr x, const Dims& dims);
Expr mean(Expr x, const Dims& dims);
Expr amax(Expr x, const Dims& dims);
Expr amin(Expr x, const Dims& dims);
struct Moments {
  Expr mean;
  Expr variance;  // biased
};
Moments moments(Expr x, const Dims& dims);
/// Drops reduced dimensions.
Expr squeeze(Expr x, const Dims& dims);
Dims all_dims(Expr x);

// Along one dimension.
Expr softmax(Expr x, int dim);
Expr cumsum(Expr x, int dim);
/// Values and i64 indices, sorted; of equal values, the lower index comes first.
std::pair<Expr, Expr> topk(Expr x, int dim, const Size& k, bool largest);

/// NumPy's matmul, for any ranks from 1.
Expr matmul(Expr a, Expr b);

/// The geometry of a convolution or pooling, one entry for each of 1 to 3 spatial dimensions.
/// Padding is the same at both ends: use `pad` for the rest.
struct Window {
  std::vector<std::int64_t> stride;
  std::vector<std::int64_t> padding;
  std::vector<std::int64_t> dilation;
};

/// x is [N, C, spatial...] and the weight is [M, C / groups, kernel...].
Expr conv(Expr x, Expr weight, std::optional<Expr> bias, const Window& window, std::int64_t groups);
/// The weight is [C, M / groups, kernel...].
Expr conv_transpose(Expr x, Expr weight, std::optional<Expr> bias, const Window& window,
                    std::int64_t groups, const std::vector<std::int64_t>& output_padding);
/// Values, and i64 indices into each channel's flattened spatial dimensions.
std::pair<Expr, Expr> max_pool(Expr x, const std::vector<std::int64_t>& kernel,
                               const Window& window, bool ceil_mode);
/// The window's dilation is 1.
Expr avg_pool(Expr x, const std::vector<std::int64_t>& kernel, const Window& window, bool ceil_mode,
              bool count_padding);

}  // namespace koila
