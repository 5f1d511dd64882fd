#include "compiler/ops/layers.h"

#include "compiler/ir/operator.h"
#include "compiler/ops/custom_gradient.h"

namespace koila {
namespace {

/// Moments in the accumulator's type.
Moments wide_moments(Expr x, const Dims& dims) {
  Dims wrapped;
  for (const int dim : dims) wrapped.push_back(wrap_dim(dim, x.rank()));
  const auto both = x.builder->nodes("koila::moments", {x}, {{"dims", shape_of(wrapped)}});
  return {both[0], both[1]};
}

/// The two terms of a log-sum-exp. Added first, they would lose the small one's digits.
struct LogSumExp {
  Expr peak;
  Expr rest;
};

LogSumExp log_sum_exp(Expr x, int dim) {
  const Expr peak = widened(amax(detach(x), {dim}));  // the shift cancels, so it has no gradient
  return {peak, log(sum(exp(widened(x) - peak), {dim}))};
}

/// Applies whichever statistics, which broadcast against x.
Expr standardize(Expr x, const Moments& moments, std::optional<Expr> weight,
                 std::optional<Expr> bias, double epsilon, bool small_scale) {
  Expr scale = rsqrt(moments.variance + epsilon);
  if (weight && small_scale) scale = scale * widened(*weight);
  Expr y = (widened(x) - moments.mean) * scale;
  if (weight && !small_scale) y = y * widened(*weight);
  return cast(bias ? y + widened(*bias) : y, x.dtype());
}

Moments ghost_moments(Expr x, const Dims& spatial) {
  const auto over_chunk = [&](Expr v) { return x.builder->node("koila::chunk_mean", {v}); };
  const Moments own = wide_moments(x, spatial);
  const Expr mean = over_chunk(own.mean);
  return {mean, over_chunk(own.variance + (own.mean - mean) * (own.mean - mean))};
}

/// `picked` gives each sample's loss from its label, which has a dimension of size 1 for classes.
template <class Pick>
Expr class_loss(Expr scores, Expr target, const ClassLoss& loss, const Pick& picked) {
  if (scores.rank() < 2 || target.rank() != scores.rank() - 1 || is_floating(target.dtype())) {
    fail("a class loss takes scores [N, C, ...] and integer labels [N, ...], not ", scores.type(),
         " and ", target.type());
  }
  Expr label = unsqueeze(cast(target, DType::i64), 1);
  std::optional<Expr> scored;
  if (loss.ignore_index) {
    scored = pointwise("ne", {label, scalar_like(label, Size(*loss.ignore_index))});
    label = where(*scored, label, scalar_like(label, 0.0));
  }
  Expr each = picked(label);
  Expr weight = full(*scores.builder, label.shape(), each.dtype(), 1.0);
  if (loss.class_weights) {
    weight = take(widened(*loss.class_weights), 0, label);
    each = each * weight;
  }
  if (scored) {
    each = where(*scored, each, scalar_like(each, 0.0));
    weight = where(*scored, weight, scalar_like(each, 0.0));
  }
  if (loss.reduction == Reduction::none) return cast(squeeze(each, 1), scores.dtype());
  Expr total = sum(each, all_dims(each));
  if (loss.reduction == Reduction::mean) total = total / sum(weight, all_dims(weight));
  return cast(reshape(total, {}), scores.dtype());
}

}  // namespace

Expr log_softmax(Expr x, int dim) {
  const LogSumExp parts = log_sum_exp(x, dim);
  return cast(widened(x) - parts.peak - parts.rest, x.dtype());
}

Expr normalize(Expr x, const Dims& dims, std::optional<Expr> weight, std::optional<Expr> bias,
               double epsilon) {
  // A weight that is constant along `dims` joins the scale, which saves a pass in each direction.
  bool small_scale = weight.has_value();
  for (const int dim : dims) {
    const int from_end = wrap_dim(dim, x.rank()) - x.rank();
    if (weight && -from_end <= weight->rank() && weight->size(from_end) != 1) small_scale = false;
  }
  return standardize(x, wide_moments(x, dims), weight, bias, epsilon, small_scale);
}

BatchNormResult batch_norm(Expr x, const BatchNorm& layer, Statistics statistics) {
  Shape channels(x.rank(), 1);
  channels[wrap_dim(1, x.rank())] = x.size(1);
  const auto by_channel = [&](Expr v) {
    return cast(reshape(v, channels), accumulator_type(x.dtype()));
  };
  const auto apply = [&](const Moments& moments) {
    return standardize(x, moments, by_channel(layer.weight), by_channel(layer.bias), layer.epsilon,
                       true);
  };
  if (statistics == Statistics::frozen) {
    return {apply({by_channel(layer.running_mean), by_channel(layer.running_variance)}),
            layer.running_mean, layer.running_variance};
  }

  Dims dims = all_dims(x);
  dims.erase(dims.begin() + 1);
  const Moments batch = wide_moments(x, dims);
  const Expr y = apply(
      statistics == Statistics::batch ? batch : ghost_moments(x, {dims.begin() + 1, dims.end()}));

  Size count = 1;
  for (const int dim : dims) count = count * x.size(dim);
  Expr variance = batch.variance;
  if (layer.unbiased) {
    if (!x.builder->assume_at_most(2, count)) {
      fail("BatchNorm in training needs more than one value for each channel, and has ", x.type());
    }
    variance = variance * (scalar_like(variance, count) / scalar_like(variance, count - 1));
  }
  const auto moved = [&](Expr running, Expr towards) {
    const Expr next = by_channel(running) * (1 - layer.momentum) + detach(towards) * layer.momentum;
    return reshape(cast(next, running.dtype()), running.shape());
  };
  return {y, moved(layer.running_mean, batch.mean), moved(layer.running_variance, variance)};
}

std::pair<Expr, Expr> dropout(Expr x, double ratio) {
  if (ratio < 0 || ratio > 1) fail("a dropout ratio of ", ratio, " is not between 0 and 1");
  if (ratio == 0) return {x, full(*x.builder, x.shape(), DType::boolean, 1.0)};
  if (ratio == 1) return {x * 0.0, full(*x.builder, x.shape(), DType::boolean, 0.0)};
  const Expr noise = uniform(*x.builder, x.shape());
  const Expr kept = le(scalar_like(noise, ratio), noise);
  return {where(kept, x * (1 / (1 - ratio)), scalar_like(x, 0.0)), kept};
}

Expr cross_entropy(Expr logits, Expr target, const ClassLoss& loss) {
  return class_loss(logits, target, loss, [&](Expr label) {
    // The label's logit is read first, so that the exponentials can overwrite the logits.
    Expr right = widened(gather(logits, 1, label));
    // The two terms of the label's gradient nearly cancel, so they are added before any rounding.
    if (right.dtype() != logits.dtype())
      right = with_gradient_of(right, gather(widened(logits), 1, label));
    const LogSumExp parts = log_sum_exp(logits, 1);
    return parts.rest - (right - parts.peak);
  });
}

Expr nll_loss(Expr log_probabilities, Expr target, const ClassLoss& loss) {
  return class_loss(log_probabilities, target, loss,
                    [&](Expr label) { return -widened(gather(log_probabilities, 1, label)); });
}

}  // namespace koila
