#include "passes/transform/fuse_attention.h"

#include <algorithm>
#include <cmath>

#include "compiler/ops/math.h"
#include "passes/transform/attention_masks.h"
#include "runtime/cost/attention_scratch.h"

namespace koila {
namespace {

/// The operator cannot be split along a head's width, which a wider product may need.
constexpr std::int64_t kWidestHead = 1024;
/// The most nodes between the first product and the softmax.
constexpr int kLongestChain = 16;

/// (gate ? scale * query keys : 0) + masks, with `batch` as its leading dimensions.
struct Scores {
  Expr query;
  Expr keys;  // transposed
  Shape product_batch;
  Shape batch;
  double scale = 1;
  Masks masks;
  std::optional<Expr> gate;
  bool finite_fill = false;  // which a scale could lift above kGatedBias

  [[nodiscard]] bool hides() const { return !masks.limits.empty() || !masks.conditions.empty(); }
};

bool is_floating_cast(Rewriter& r, const Node& node) {
  return node.op->is(Builtin::cast) && is_floating(r.operand(node, 0).dtype());
}

bool is_regrouping(Rewriter& r, const Node& node) {
  return node.op->is(Builtin::reshape) && keeps_matrices(r, node);
}

/// The other operand and the number, if the node multiplies or divides by a positive number.
std::optional<std::pair<Expr, double>> scaling_of(Rewriter& r, const Node& node) {
  const bool divides = node.op->opcode == Opcode::div;
  for (std::size_t i = divides ? 1 : 0; i < 2 && (divides || node.op->opcode == Opcode::mul); ++i) {
    const double number = r.number(r.operand(node, i)).value_or(0);
    const Expr other = r.operand(node, 1 - i);
    if (number > 0 && std::isnormal(number) && other.shape() == r.result(node).shape())
      return std::pair(other, divides ? 1 / number : number);
  }
  return std::nullopt;
}

Expr total_bias(const std::vector<Expr>& biases, Expr like) {
  const DType dtype = accumulator_type(like.dtype());
  Expr total = full(*like.builder, {}, dtype, 0.0);
  for (const Expr bias : biases) total = total + cast(bias, dtype);
  return total;
}

Expr both(const std::optional<Expr>& a, Expr b) {
  return a ? pointwise("logical_and", {*a, b}) : b;
}

/// Scores that are kept where `condition` is `wanted`, and elsewhere replaced by `fill`.
std::optional<Scores> filled(Rewriter& r, Scores scores, Expr condition, bool wanted, double fill) {
  if (fill == -HUGE_VAL) {
    const Masks masks = masks_where(r, condition, wanted);
    scores.masks.append(masks);
    // These become a bias, which alone would not hide a NaN.
    for (const Expr seen : masks.conditions) scores.gate = both(scores.gate, seen);
    return scores;
  }
  // A finite number hides nothing in a row that is filled whole, so it has to stay a bias.
  if (!(fill <= kGatedBias) || scores.hides()) return std::nullopt;
  const Expr kept = wanted ? condition : pointwise("logical_not", {condition});
  const Expr bias = total_bias(scores.masks.biases, scores.query);
  scores.masks.biases = {where(kept, bias, scalar_like(bias, fill))};
  scores.gate = both(scores.gate, kept);
  scores.finite_fill = true;
  return scores;
}

std::optional<Scores> scores_of(Rewriter& r, Expr x, int depth = 0) {
  const auto node = depth < kLongestChain && r.has_one_reader(x) ? r.producer(x) : std::nullopt;
  if (!node) return std::nullopt;
  if (node->op->is(Builtin::matmul)) {
    Scores scores{r.operand(*node, 0), r.operand(*node, 1), leading(x), leading(x)};
    if (node->operands.size() == 3) scores.masks = masks_adding(r, r.operand(*node, 2));
    return scores;
  }
  if (is_floating_cast(r, *node)) return scores_of(r, r.operand(*node, 0), depth + 1);
  if (is_regrouping(r, *node)) {
    auto scores = scores_of(r, r.operand(*node, 0), depth + 1);
    // Masks keep the dimensions that they broadcast over.
    if (scores && !scores->hides() && scores->masks.biases.empty()) scores->batch = leading(x);
    return scores;
  }
  const auto operand = [&](Expr y) {
    auto scores = y.shape() == x.shape() ? scores_of(r, y, depth + 1) : std::nullopt;
    return scores && scores->batch == leading(x) ? scores : std::nullopt;
  };
  if (const auto scaling = scaling_of(r, *node)) {
    auto scores = operand(scaling->first);
    if (!scores || scores->finite_fill) return std::nullopt;
    scores->scale *= scaling->second;
    for (Expr& bias : scores->masks.biases) bias = bias * scaling->second;
    return scores;
  }
  for (std::size_t i = 0; i < 2; ++i) {
    if (node->op->opcode == Opcode::add) {
      auto scores = operand(r.operand(*node, i));
      if (!scores) continue;
      scores->masks.append(masks_adding(r, r.operand(*node, 1 - i)));
      return scores;
    }
    if (node->op->opcode != Opcode::where) break;
    const auto fill = r.number(r.operand(*node, 2 - i));
    if (const auto scores = fill ? operand(r.operand(*node, 1 + i)) : std::nullopt)
      return filled(r, *scores, r.operand(*node, 0), i == 0, *fill);
  }
  return std::nullopt;
}

/// The softmax over keys that makes x, through casts and reshapes.
std::optional<Node> softmax_of(Rewriter& r, Expr x) {
  auto node = r.has_one_reader(x) ? r.producer(x) : std::nullopt;
  if (!node) return std::nullopt;
  if (is_floating_cast(r, *node) || is_regrouping(r, *node))
    return softmax_of(r, r.operand(*node, 0));
  const bool over_keys = node->op->is(Builtin::softmax) && r.signature(*node).dim() == x.rank() - 1;
  return over_keys ? node : std::nullopt;
}

/// An operand of a product, as scale * x, where each head of x stands for `group` heads.
struct Heads {
  Expr x;
  double scale = 1;
  Size group = 1;
};

bool is_transpose(Rewriter& r, const Node& node) {
  if (!node.op->is(Builtin::permute)) return false;
  Dims dims = r.signature(node).dims();
  if (dims.size() >= 2) std::swap(dims.back(), dims[dims.size() - 2]);
  return std::ranges::is_sorted(dims);
}

/// What an operand may be stripped of, so that the kernel does that work in passing.
struct Strippable {
  bool scale = false;
  bool repeats = false;
  bool transposed = false;
};

/// `operand` must have all the leading dimensions of its product, and they become `batch`.
Heads heads_of(Rewriter& r, Expr operand, Shape batch, Strippable strip) {
  Heads heads{operand};
  for (bool cast_seen = false; const auto node = r.producer(heads.x);) {
    const auto scaling = strip.scale ? scaling_of(r, *node) : std::nullopt;
    if (scaling) {
      heads = {scaling->first, heads.scale * scaling->second};
      continue;
    }
    if (is_transpose(r, *node)) {
      strip.transposed = !strip.transposed;
    } else if (is_floating_cast(r, *node) && !cast_seen) {
      cast_seen = true;  // a second one may round on purpose
    } else if (!is_regrouping(r, *node)) {
      break;
    }
    heads.x = r.operand(*node, 0);
  }
  const auto repeat = strip.repeats ? r.made_by(heads.x, Builtin::expand) : std::nullopt;
  if (repeat && heads.x.rank() >= 3 && batch.size() >= 2) {
    Shape single = heads.x.shape();
    const Size group = std::exchange(single[single.size() - 3], 1);
    const auto distinct = divide_exactly(batch.back(), group);
    if (distinct && r.operand(*repeat, 0).shape() == single) {
      heads = {r.operand(*repeat, 0), heads.scale, group};
      batch.back() = *distinct;
    }
  }
  if (strip.transposed) heads.x = transpose(heads.x, -1, -2);
  batch.insert(batch.end(), {heads.x.size(-2), heads.x.size(-1)});
  heads.x = reshape(heads.x, batch);
  // The kernels widen what they read themselves.
  if (element_bytes(heads.x.dtype()) >= element_bytes(operand.dtype()))
    heads.x = cast(heads.x, operand.dtype());
  return heads;
}

/// Turns any leading dimensions into the operator's batch, heads and group.
class AttentionLayout {
 public:
  AttentionLayout(Shape batch, Size group) : batch_(std::move(batch)), group_(std::move(group)) {}

  [[nodiscard]] bool varies_by_head(Expr x) const {
    return batch_.size() >= 2 && size_from_end(x, -3) != 1;
  }

  /// `grouped` is false for keys and values, which have a head for each group.
  Expr operator()(Expr x, bool grouped = true) const {
    Shape shape = x.shape();
    shape.insert(shape.begin(), batch_.size() + 2 - shape.size(), 1);
    x = reshape(x, shape);
    const auto samples = std::ssize(batch_) - (batch_.size() >= 2 ? 1 : 0);
    const auto sample_count = [&] { return product({shape.begin(), shape.begin() + samples}); };
    if (sample_count() != 1) std::copy_n(batch_.begin(), samples, shape.begin());
    const Size heads = varies_by_head(x) ? x.size(-3) : 1;
    const Size group = grouped && heads != 1 ? group_ : 1;
    return reshape(expand(x, shape), {sample_count(), divide_exactly(heads, group).value(), group,
                                      x.size(-2), x.size(-1)});
  }

 private:
  Shape batch_;
  Size group_;
};

/// False if a mask's sizes equal the scores' only by a guard.
bool add_masks(Attention& fused, Scores scores, const AttentionLayout& frame) {
  Masks& masks = scores.masks;
  Shape shape = scores.batch;
  shape.insert(shape.end(), {fused.query.size(-2), fused.key.size(-2)});
  const auto framed = [&](Expr x, bool along_keys) {
    const Expr own = frame(x);
    Shape wide = own.shape();
    if (along_keys) wide.back() = shape.back();
    return expand(own, wide);
  };
  const auto misfit = [&](Expr x) {
    const Shape own = x.shape();
    return own.size() > shape.size() ||
           !std::equal(own.rbegin(), own.rend(), shape.rbegin(),
                       [](const Size& a, const Size& b) { return a == 1 || a == b; });
  };
  if (std::ranges::any_of(masks.biases, misfit) || std::ranges::any_of(masks.conditions, misfit) ||
      std::ranges::any_of(masks.limits, misfit, &Limit::keys) ||
      std::ranges::any_of(masks.limits, misfit, &Limit::queries)) {
    return false;
  }
  for (const Limit& limit : masks.limits) {
    if (frame.varies_by_head(limit.keys) || frame.varies_by_head(limit.queries)) {
      masks.conditions.push_back(le(limit.keys, limit.queries));
    } else {
      fused.limits.push_back({framed(limit.keys, true), framed(limit.queries, false)});
    }
  }
  if (masks.biases.empty() && masks.conditions.empty()) return true;
  Expr bias = total_bias(masks.biases, fused.query);
  for (const Expr seen : masks.conditions) bias = where(seen, bias, scalar_like(bias, -HUGE_VAL));
  fused.bias = framed(bias, true);
  if (scores.gate) fused.gate = framed(*scores.gate, true);
  return true;
}

bool is_narrow(const Size& width) {
  const std::int64_t number = width.constant().value_or(0);
  return number > 0 && number <= kWidestHead;
}

Expr broadcast_to(Expr x, Shape batch) {
  batch.insert(batch.end(), {x.size(-2), x.size(-1)});
  return expand(x, batch);
}

std::optional<Expr> fuse(Rewriter& r, const Node& node) {
  if (!node.op->is(Builtin::matmul)) return std::nullopt;
  const Expr result = r.result(node);
  const Expr weights = r.operand(node, 0);
  const Expr values = r.operand(node, 1);
  const auto softmax = softmax_of(r, weights);
  const auto scores = softmax ? scores_of(r, r.operand(*softmax, 0)) : std::nullopt;
  if (!scores || leading(weights) != leading(result) || !is_narrow(values.size(-1)) ||
      !is_narrow(scores->query.size(-1)) || scores->keys.size(-2) != scores->query.size(-1) ||
      scores->keys.size(-1) != values.size(-2) || product(scores->batch) == 0 ||
      product(scores->batch) != product(leading(result))) {
    return std::nullopt;
  }

  const auto heads = [&](Expr x, const Shape& product_batch, Strippable strip) {
    return heads_of(r, broadcast_to(x, product_batch), scores->batch, strip);
  };
  const auto keys_and_values = [&](bool repeats) {
    return std::pair(heads(scores->keys, scores->product_batch, {true, repeats, true}),
                     heads(values, leading(result), {false, repeats}));
  };
  const Heads query = heads(scores->query, scores->product_batch, {true});
  auto [key, value] = keys_and_values(true);
  if (key.group != value.group) std::tie(key, value) = keys_and_values(false);

  const bool alike = query.x.dtype() == value.x.dtype() && key.x.dtype() == value.x.dtype();
  const bool doubles = scores->query.dtype() == DType::f64 || values.dtype() == DType::f64;
  const DType dtype = doubles ? DType::f64 : (alike ? value.x.dtype() : DType::f32);
  const AttentionLayout frame(scores->batch, key.group);
  Attention fused{.query = frame(cast(query.x, dtype)),
                  .key = frame(cast(key.x, dtype), false),
                  .value = frame(cast(value.x, dtype), false),
                  .scale = scores->scale * query.scale * key.scale,
                  .zero_masked = r.signature(*softmax).get<bool>("zero_masked")};
  if (!add_masks(fused, *scores, frame)) return std::nullopt;
  const Expr mixed = cast(reshape(attention(fused), result.shape()), result.dtype());
  return node.operands.size() == 3 ? mixed + r.operand(node, 2) : mixed;
}

}  // namespace

Graph fuse_attention(Graph graph) { return Rewriter::run(std::move(graph), fuse); }

}  // namespace koila
