// ATen's losses.

#include <cmath>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/torch/aten/call.h"
#include "compiler/ops/custom_gradient.h"

namespace koila {
namespace {

using R = AtenResult;

Reduction reduction_of(AtenCall& c) {
  const std::int64_t code = c.integer("reduction", 1);
  return code == 0 ? Reduction::none : code == 1 ? Reduction::mean : Reduction::sum;
}

Expr reduce(AtenCall& c, Expr each) {
  if (reduction_of(c) == Reduction::none) return each;
  return reshape((reduction_of(c) == Reduction::mean ? mean : sum)(each, all_dims(each)), {});
}

/// -sum over classes of weight * share * log_softmax
Expr against_shares(AtenCall& c, Expr logits, std::optional<Expr> shares) {
  Expr terms = log_softmax(logits, 1);
  if (shares) terms = terms * *shares;
  if (c.has("weight"))
    terms = terms * along(cast(c.tensor("weight"), terms.dtype()), 1, logits.rank());
  return -squeeze(sum(terms, {1}), 1);
}

Expr class_loss(AtenCall& c, Expr scores, Expr target) {
  const double smoothing = c.number("label_smoothing", 0);
  ClassLoss loss{c.optional("weight"), c.integer("ignore_index", -100), reduction_of(c)};
  if (c.op != "cross_entropy_loss") return nll_loss(scores, target, loss);
  if (smoothing == 0 && !is_floating(target.dtype())) return cross_entropy(scores, target, loss);

  const DType dtype =
      is_floating(target.dtype()) ? c.result_type({c.at(0), c.get("target")}) : scores.dtype();
  scores = cast(scores, accumulator_type(dtype));
  if (loss.class_weights) loss.class_weights = cast(*loss.class_weights, scores.dtype());
  const Expr even = scalar_like(scores, smoothing) / scalar_like(scores, scores.size(1));
  if (is_floating(target.dtype())) {
    const Expr shares = cast(target, scores.dtype()) * (1 - smoothing) + even;
    return cast(reduce(c, against_shares(c, scores, shares)), dtype);
  }
  const Expr ignored = eq(target, scalar_like(target, Size(*loss.ignore_index)));
  const auto scored = [&](Expr x) { return where(ignored, scalar_like(x, 0), x); };
  Expr smooth = scored(against_shares(c, scores, {}));
  if (loss.reduction != Reduction::none) smooth = reshape(sum(smooth, all_dims(smooth)), {});
  if (loss.reduction == Reduction::mean) {
    const Expr weights = scored(loss.class_weights ? take(*loss.class_weights, 0, scored(target))
                                                   : scalar_like(scores, 1));
    smooth = smooth / reshape(sum(weights, all_dims(weights)), {});
  }
  return cast(cross_entropy(scores, target, loss) * (1 - smoothing) + smooth * even, dtype);
}

R class_loss_of(AtenCall& c) {
  if (c.x().rank() > 1) return class_loss(c, c.x(), c.tensor("target"));
  return reshape(class_loss(c, unsqueeze(c.x(), 0), unsqueeze(c.tensor("target"), 0)), {});
}

R distance_loss(AtenCall& c) {
  const std::vector<Expr> x = c.promoted({c.at(0), c.get("target")});
  const Expr error = x[0] - x[1];
  if (c.op == "mse_loss") return reduce(c, error * error);
  const double knee = c.op == "l1_loss" ? 0 : c.number(c.op == "huber_loss" ? "delta" : "beta", 1);
  if (knee == 0) return reduce(c, abs(error));
  const Expr smooth = with_slopes(where(lt(abs(error), scalar_like(error, knee)),
                                        error * error * (0.5 / knee), abs(error) - knee / 2),
                                  {{error, clamp(error / knee, -1, 1)}});
  return reduce(c, c.op == "huber_loss" ? smooth * knee : smooth);
}

R weighted(AtenCall& c, Expr each) {
  return reduce(c, c.has("weight") ? each * cast(c.tensor("weight"), each.dtype()) : each);
}

/// PyTorch stops each logarithm at -100, and the divisor of the gradient at 1e-12.
R binary_loss(AtenCall& c) {
  const Expr p = c.x();
  const Expr target = cast(c.tensor("target"), p.dtype());
  const auto at_least = [](Expr x, double least) {
    return pointwise("maximum", {x, scalar_like(x, least)});
  };
  const Expr if_true = log(p);
  const Expr if_false = pointwise("log1p", {-p});
  const Expr each = (target - 1.0) * at_least(if_false, -100) - target * at_least(if_true, -100);
  return weighted(c, with_slopes(each, {{p, (p - target) / at_least((1.0 - p) * p, 1e-12)},
                                        {target, if_false - if_true}}));
}

R binary_loss_of_logits(AtenCall& c) {
  const Expr x = c.x();
  const Expr target = cast(c.tensor("target"), x.dtype());
  const Expr boost =
      c.has("pos_weight") ? cast(c.tensor("pos_weight"), x.dtype()) : scalar_like(x, 1);
  const Expr if_true = softplus(-x) * boost;
  const Expr if_false = softplus(x);
  const Expr slope = (boost * target + (1.0 - target)) * pointwise("sigmoid", {x}) - boost * target;
  return weighted(c, with_slopes(target * if_true + (1.0 - target) * if_false,
                                 {{x, slope}, {target, if_true - if_false}}));
}

R divergence(AtenCall& c) {
  const std::vector<Expr> x = c.promoted({c.at(0), c.get("target")});
  const Expr target = x[1];
  if (c.flag("log_target")) return reduce(c, exp(target) * (target - x[0]));
  // 0 log 0 is 0, and has no derivative: PyTorch's is 0 / 0.
  const Expr own = log(where(eq(target, scalar_like(target, 0)), scalar_like(target, 1), target));
  return reduce(c, with_slopes(target * own, {{target, own + target / target}}) - target * x[0]);
}

/// As in PyTorch, Euclidean distances come from a product unless there are few rows or the caller
/// forbids it. A distance of 0 has no gradient.
R distances(AtenCall& c) {
  constexpr std::int64_t kWithoutProduct = 2;
  const Expr a = c.x();
  const Expr b = c.tensor("x2");
  const double p = c.number("p", 2);
  if (a.rank() < 2 || b.rank() < 2) fail("it takes matrices, not ", a.type(), " and ", b.type());
  const bool has_few_rows = std::max(c.context.hint(a.size(-2)), c.context.hint(b.size(-2))) <= 25;
  const std::int64_t mode = c.integer("compute_mode", 0);
  const bool is_empty = product(a.shape()) == 0 || product(b.shape()) == 0;
  if (p != 2 || is_empty || mode == kWithoutProduct || (mode == 0 && has_few_rows)) {
    const Expr differences = unsqueeze(a, -2) - unsqueeze(b, -3);
    const int last = differences.rank() - 1;
    const Expr y = norm(differences, {last}, p);
    if (p == 0) return squeeze(with_zero_gradients(y, {sum(differences, {last})}), last);
    if (!std::isinf(p)) return squeeze(y, last);
    // Unlike those of a norm, differences that tie for the largest each get all of the gradient.
    const Expr sizes = abs(differences);
    const Expr zero = scalar_like(y, 0);
    const Expr ordered = where(pointwise("isnan", {sizes}), zero, sizes);
    const Expr largest = where(eq(sizes, amax(ordered, {last})), sizes, zero);
    return squeeze(with_gradient_of(y, sum(largest, {last})), last);
  }
  const auto lengths = [](Expr x) { return sum(x * x, {x.rank() - 1}); };
  const Expr squares =
      lengths(a) + transpose(lengths(b), -1, -2) - matmul(a, transpose(b, -1, -2)) * 2.0;
  return root(pointwise("relu", {squares}));
}

}  // namespace

void add_aten_losses(AtenTable& t) {
  t.add("cross_entropy_loss nll_loss nll_loss_nd nll_loss2d", class_loss_of);
  t.add_wide("mse_loss l1_loss smooth_l1_loss huber_loss", distance_loss);
  t.add_wide("binary_cross_entropy", binary_loss);
  t.add_wide("binary_cross_entropy_with_logits", binary_loss_of_logits);
  t.add_wide("kl_div", divergence);
  t.add_wide("cdist", distances);
  t.add_wide("cosine_similarity", [](AtenCall& c) -> R {
    const Shape shape = broadcast_shapes(c.context, c.x().shape(), c.tensor("x2").shape());
    const int dim = wrap_dim(c.integer("dim", 1), static_cast<int>(shape.size()));
    const std::vector<Expr> both = c.promoted({c.at(0), c.at(1)});
    const auto unit = [&](Expr x) {
      x = broadcast_to(x, shape);
      const Expr length = norm(x, {dim}, 2);
      const Expr least = scalar_like(x, c.number("eps", 1e-8));
      return x / with_gradient_of(pointwise("maximum", {length, least}), length);
    };
    return squeeze(sum(unit(both[0]) * unit(both[1]), {dim}), dim);
  });
}

}  // namespace koila
