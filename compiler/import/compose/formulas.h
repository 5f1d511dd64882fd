#pragma once

// Activations and reductions that are short formulas in the operators of math.h.

#include <optional>

#include "compiler/import/compose/shapes.h"

namespace koila {

Expr abs(Expr x);
/// The square root, with no gradient at 0.
Expr root(Expr x);
Expr power(Expr x, double exponent);
/// With PyTorch's gradient: x gets all of it where it equals a bound, and none where it is NaN.
Expr clamp(Expr x, std::optional<Expr> low, std::optional<Expr> high);
Expr clamp(Expr x, double low, double high);
/// start, start + step, ... up to `end`, which is left out.
Expr range(Builder& builder, const Scalar& start, const Scalar& end, const Scalar& step,
           DType dtype);
/// Normal with mean 0 and variance 1, as f32.
Expr gaussian(Builder& builder, const Shape& shape);

/// Uniform in [0, 1). Rounding one of f32 to 16 bits could give 1.
Expr uniform(Builder& builder, const Shape& shape, DType dtype);

Expr leaky_relu(Expr x, Expr slope);
/// x where it is positive, else alpha * (exp(x * input_scale) - 1).
Expr elu(Expr x, double alpha, double input_scale = 1);
Expr softplus(Expr x);
/// alpha * x + beta, kept in [0, 1]. It has no gradient at the corners.
Expr hard_sigmoid(Expr x, double alpha = 1.0 / 6, double beta = 0.5);

// These keep their dimensions, as those of math.h do. For 16 bits they compute in float32.
Expr log_sum_exp(Expr x, const Dims& dims);
/// The p-norm, whose gradient at 0 is 0.
Expr norm(Expr x, const Dims& dims, double p);
/// Reduced sizes are fixed.
Expr product(Expr x, const Dims& dims);
/// The greatest or the least, for truth values and for no elements too.
Expr extreme(Expr x, const Dims& dims, bool largest);
/// The same along one dimension, with its index. Of equal elements the first is chosen, and gets
/// all of the gradient. A NaN is always chosen.
std::pair<Expr, Expr> first_extreme(Expr x, int dim, bool largest);
Expr cumulative_product(Expr x, int dim);

/// x is [N, C, ...]. The weight and the bias, where given, are [C].
Expr group_norm(Expr x, const Size& groups, std::optional<Expr> weight, std::optional<Expr> bias,
                double epsilon);
Expr rms_norm(Expr x, const Dims& dims, double epsilon, std::optional<Expr> weight = {});

}  // namespace koila
