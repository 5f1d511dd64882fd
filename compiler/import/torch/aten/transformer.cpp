// Attention, and the fused layers that PyTorch's transformers call in eval mode.

#include <cmath>
#include <limits>

#include "compiler/import/torch/aten/call.h"
#include "compiler/ops/scaled_attention.h"

namespace koila {
namespace {

using R = AtenResult;

R scaled_dot_product(AtenCall& c) {
  const Expr query = c.x();
  AttentionOptions options{
      .scale = c.has("scale") ? std::optional(c.number("scale")) : std::nullopt,
      .mask = c.optional("attn_mask"),
      .causal = c.flag("is_causal"),
      .grouped = c.flag("enable_gqa")};
  // PyTorch returns early from an empty call, which leaves the mask with no gradient.
  if (options.mask && product(query.shape()) == 0) options.mask = detach(*options.mask);
  const Expr weights = attention_weights(query, c.tensor("key"), options);
  const Expr value = c.tensor("value");
  return matmul(c.context.dropout(weights, c.number("dropout_p", 0), true).first,
                options.grouped ? repeat_heads(value, query.size(-3)) : value);
}

Expr affine(Expr x, Expr weight, Expr bias) { return matmul(x, transpose(weight, 0, 1)) + bias; }

/// The result, and each head's shares. The three sources are [batch, length, width].
std::pair<Expr, Expr> attend(AtenCall& c, const std::vector<Expr>& sources, std::int64_t heads) {
  const std::int64_t width = c.integer("embed_dim");
  if (heads < 1) fail("it cannot have ", heads, " heads");
  const std::vector<Expr> weights = split(c.tensor("qkv_weight"), 0, Shape(3, width));
  const std::vector<Expr> biases = split(c.tensor("qkv_bias"), 0, Shape(3, width));
  const std::int64_t each = width / heads;
  const auto projected = [&](std::size_t i) {
    return transpose(regroup(affine(sources[i], weights[i], biases[i]), 2, 3, {heads, each}), 1, 2);
  };
  Expr scores = matmul(projected(0) / std::sqrt(each), transpose(projected(1), 2, 3));
  const bool of_keys = c.integer("mask_type", 2) == 1;
  if (c.has("mask")) {
    const Expr hidden = cast(c.tensor("mask"), DType::boolean);
    scores = where(of_keys ? regroup(hidden, 1, 1, {1, 1}) : hidden,
                   scalar_like(scores, -std::numeric_limits<double>::infinity()), scores);
  }
  const Expr shares = softmax(scores, -1);
  const Expr mixed = flatten(transpose(matmul(shares, projected(2)), 1, 2), 2, 4);
  return {affine(mixed, c.tensor("proj_weight"), c.tensor("proj_bias")), shares};
}

R attention_layer(AtenCall& c) {
  const auto [y, shares] =
      attend(c, {c.x(), c.tensor("key"), c.tensor("value")}, c.integer("num_head"));
  c.ignore("need_weights");
  return std::vector{y,
                     c.flag("average_attn_weights", true) ? squeeze(mean(shares, {1}), 1) : shares};
}

R encoder_layer(AtenCall& c) {
  const auto residual = [&](Expr x, int number, const auto& work) {
    const auto norm = [&](Expr of) {
      return normalize(of, {2}, c.tensor(concat("norm_weight_", number)),
                       c.tensor(concat("norm_bias_", number)), c.number("eps"));
    };
    return c.flag("norm_first") ? x + work(norm(x)) : norm(x + work(x));
  };
  const Expr attended = residual(
      c.x(), 1, [&](Expr x) { return attend(c, {x, x, x}, c.integer("num_heads")).first; });
  return residual(attended, 2, [&](Expr x) {
    const Expr wide = affine(x, c.tensor("ffn_weight_1"), c.tensor("ffn_bias_1"));
    return affine(pointwise(c.flag("use_gelu") ? "gelu" : "relu", {wide}), c.tensor("ffn_weight_2"),
                  c.tensor("ffn_bias_2"));
  });
}

}  // namespace

void add_aten_transformer(AtenTable& t) {
  t.add("scaled_dot_product_attention", scaled_dot_product);
  t.add("_native_multi_head_attention", attention_layer);
  t.add("_transformer_encoder_layer_fwd", encoder_layer);
}

}  // namespace koila
