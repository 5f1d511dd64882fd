// ONNX's Attention. Its function body gives NaN for a query that sees no key, where runtimes and
// PyTorch give zeros.

#include "compiler/import/onnx/scaled_attention.h"

#include <cmath>

#include "compiler/import/onnx/call.h"
#include "compiler/ops/scaled_attention.h"

namespace koila {
namespace {

/// All that hides keys, as one mask. With a `causal_offset`, query i sees the keys up to i plus it.
std::optional<Expr> mask_of(OnnxCall& c, Expr query, Expr key,
                            const std::optional<Size>& causal_offset) {
  std::optional<Expr> mask = c.optional(3);
  const Size keys = key.size(2);
  // From opset 24, a short mask hides the keys past its end. Free sizes may only seem to differ.
  if (mask && c.opset >= 24 && mask->size(-1) != 1 && provably_at_most(mask->size(-1) + 1, keys)) {
    mask = pad(additive(*mask, query), mask->rank() - 1, 0, keys - mask->size(-1), -HUGE_VAL);
  }
  const auto restrict_to = [&](Expr seen) {
    if (!mask) {
      mask = seen;
    } else if (mask->dtype() == DType::boolean) {
      mask = pointwise("logical_and", {*mask, seen});
    } else {
      mask = additive(*mask, query) + additive(seen, query);
    }
  };
  if (causal_offset)
    restrict_to(
        le(arange(c.context, keys), positions(query, 2) + value_of(c.context, *causal_offset)));
  if (c.has(6)) restrict_to(lt(arange(c.context, keys), along(c.input(6), 0, 4)));
  return mask;
}

/// The shares, and the stage of their making that the node's last output is.
std::pair<Expr, Expr> staged_weights(OnnxCall& c, Expr query, Expr key,
                                     const AttentionOptions& options, DType precision) {
  const double scale =
      options.scale ? *options.scale : 1 / std::sqrt(fixed(c.context, query.size(3)));
  std::vector stages{matmul(query * scale, transpose(repeat_heads(key, query.size(1)), 2, 3))};
  const double cap = c.number("softcap", 0);
  stages.push_back(cap > 0 ? pointwise("tanh", {stages[0] / cap}) * cap : stages[0]);
  stages.push_back(options.mask ? stages[1] + additive(*options.mask, query) : stages[1]);
  const Expr shares = softmax(cast(stages[2], precision), 3);
  stages.push_back(
      cast(where(pointwise("isnan", {shares}), scalar_like(shares, 0), shares), query.dtype()));
  return {stages[3], stages[wrap_dim(c.integer("qk_matmul_output_mode", 0), 4)]};
}

Results attention(OnnxCall& c) {
  const Expr query = split_heads(c.input(0), c.integer("q_num_heads", 0));
  const auto with_past = [&](std::size_t now, std::size_t past) {
    const Expr x = split_heads(c.input(now), c.integer("kv_num_heads", 0));
    return c.has(past) ? cat({c.input(past), x}, 2) : x;
  };
  const Expr key = with_past(1, 4);
  const Expr value = with_past(2, 5);
  const DType precision = c.attribute("softmax_precision") != nullptr
                              ? onnx_dtype(c.get<std::int64_t>("softmax_precision"))
                              : query.dtype();
  c.ignore("qk_matmul_output_mode");
  const bool staged = c.number("softcap", 0) > 0 || c.wants(3) ||
                      (precision != query.dtype() && precision != DType::f32);
  const bool causal = c.flag("is_causal");
  AttentionOptions options{.causal = causal && !staged && !c.has(4), .grouped = true};
  if (const auto* scale = c.find<double>("scale")) options.scale = *scale;
  std::optional<Size> offset;
  if (causal && !options.causal) offset = c.has(4) ? c.input(4).size(2) : Size(0);
  options.mask = mask_of(c, query, key, offset);

  Expr shares;
  Expr stage;
  if (staged) {
    std::tie(shares, stage) = staged_weights(c, query, key, options, precision);
  } else {
    shares = stage = attention_weights(query, key, options);
  }
  const Expr y = matmul(shares, cast(repeat_heads(value, query.size(1)), query.dtype()));
  return std::vector{c.input().rank() == 3 ? merge_heads(y) : y, key, value, stage};
}

Results flex_attention(OnnxCall& c) {
  const Expr query = c.input(0);
  const DType usual = query.dtype() == DType::f64 ? DType::f64 : DType::f32;
  const DType precision = onnx_dtype(c.integer("softmax_precision", onnx_code(usual)));
  const auto shared = [&](std::size_t i) {
    return cast(repeat_heads(c.input(i), query.size(1)), precision);
  };
  const auto modified = [&](std::string_view name, Expr x) {
    const auto* body = c.find<std::shared_ptr<const OnnxGraph>>(name);
    if (body == nullptr) return x;
    const std::vector<OnnxValue> results = c.run(**body, {x});
    if (results.size() != 1) fail("its ", name, " must have one output");
    return tensor_in(results[0]);
  };
  const double scale = c.number("scale", 1 / std::sqrt(fixed(c.context, query.size(3))));
  const Expr scores = matmul(cast(query, precision) * scale, transpose(shared(1), 2, 3));
  const Expr shares = modified("prob_mod", softmax(modified("score_mod", scores), 3));
  return cast(matmul(shares, shared(2)), query.dtype());
}

}  // namespace

Expr split_heads(Expr x, std::int64_t heads) {
  if (x.rank() == 4) return x;
  if (x.rank() != 3 || heads < 1) fail(x.type(), " cannot be split into ", heads, " heads");
  return transpose(regroup(x, 2, 3, {heads, floor_div(x.size(2), heads)}), 1, 2);
}

Expr additive(Expr mask, Expr like) {
  if (mask.dtype() != DType::boolean) return cast(mask, like.dtype());
  return where(mask, scalar_like(like, 0.0), scalar_like(like, -HUGE_VAL));
}

Expr merge_heads(Expr x) { return flatten(transpose(x, 1, 2), 2, 4); }

void add_onnx_attention(OnnxTable& t) {
  t.insert({{"Attention", attention}, {"ai.onnx.preview::FlexAttention", flex_attention}});
}

}  // namespace koila
