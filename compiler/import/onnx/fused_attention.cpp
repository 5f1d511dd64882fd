// onnxruntime's attention operators, as its kernels for the CPU compute them.

#include <cmath>

#include "compiler/import/compose/indexing.h"
#include "compiler/import/onnx/quantization.h"
#include "compiler/import/onnx/scaled_attention.h"
#include "compiler/ops/scaled_attention.h"

namespace koila {
namespace {

/// Each is [batch, heads, length, width].
struct Heads {
  Expr query;
  Expr key;
  Expr value;
};

/// onnxruntime reads 0 as the usual scale.
double score_scale(OnnxCall& c, Expr query) {
  const double scale = c.number("scale", 0);
  return scale != 0 ? scale : 1 / std::sqrt(fixed(c.context, query.size(3)));
}

/// True for the keys that are no padding. The mask has each sample's end and then perhaps its
/// start, or a number for each key, or one for each query and key.
Expr unpadded_keys(OnnxCall& c, Expr mask, Expr key) {
  if (mask.rank() == 2 || mask.rank() == 3) {
    const Expr seen = unsqueeze(lt(scalar_like(mask, 0), mask), 1);
    return mask.rank() == 2 ? unsqueeze(seen, 1) : seen;
  }
  if (mask.rank() != 1) fail("a mask of ", mask.type(), " is not supported");
  const Size batch = key.size(0);
  const Expr place = arange(c.context, key.size(2));
  const auto each = [](Expr bounds) { return along(cast(bounds, DType::i64), 0, 4); };
  if (c.context.hint(mask.size(0)) == c.context.hint(batch)) return lt(place, each(mask));
  const std::vector<Expr> bounds = split(mask, 0, {batch, batch});
  return pointwise("logical_and", {lt(place, each(bounds[0])), le(each(bounds[1]), place)});
}

/// With `unidirectional`, the queries follow `past` keys.
Expr attend(OnnxCall& c, const Heads& heads, std::optional<Expr> padding, std::optional<Expr> bias,
            const Size& past) {
  const auto& [query, key, value] = heads;
  AttentionOptions options{.scale = score_scale(c, query), .mask = bias};
  const auto add = [&](Expr term) { options.mask = options.mask ? *options.mask + term : term; };
  const double hidden = c.number("mask_filter_value", -10000);
  if (padding)
    add(where(unpadded_keys(c, *padding, key), scalar_like(query, 0), scalar_like(query, hidden)));
  if (c.flag("unidirectional")) {
    Expr last = positions(query, 2) + value_of(c.context, past);
    // A lone query sees every key, also where they did not come as a past.
    if (past + query.size(2) != key.size(2))
      last =
          where(is_positive(c.context, query.size(2) - 1), last, value_of(c.context, key.size(2)));
    add(additive(le(arange(c.context, key.size(2)), last), query));
  }
  return merge_heads(matmul(attention_weights(query, key, options), value));
}

void refuse_flags(OnnxCall& c, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (c.flag(name)) fail("'", name, "' is not supported");
  }
}

/// `projected` has each token's query, key and value, and `past` is [2, batch, heads, length,
/// width].
Results attend_projected(OnnxCall& c, Expr projected, std::optional<Expr> padding,
                         std::optional<Expr> past, std::optional<Expr> bias) {
  refuse_flags(c, {"do_rotary", "past_present_share_buffer", "rotary_embedding_dim"});
  const std::int64_t count = c.get<std::int64_t>("num_heads");
  const Shape widths =
      as_sizes(c.integers("qkv_hidden_sizes", Ints(3, fixed(c.context, projected.size(2)) / 3)));
  if (widths.size() != 3) fail("it needs three qkv_hidden_sizes");
  const std::vector<Expr> parts = split(projected, 2, widths);
  Heads heads{split_heads(parts[0], count), split_heads(parts[1], count),
              split_heads(parts[2], count)};
  if (past) {
    heads.key = cat({select(*past, 0, 0), heads.key}, 2);
    heads.value = cat({select(*past, 0, 1), heads.value}, 2);
  }
  const Expr y = attend(c, heads, padding, bias, past ? past->size(3) : 0);
  return c.wants(1) ? std::vector{y, stack({heads.key, heads.value}, 0)} : std::vector{y};
}

Results self_attention(OnnxCall& c) {
  const Expr projected = matmul(c.input(0), c.input(1));
  return attend_projected(c, c.has(2) ? projected + c.input(2) : projected, c.optional(3),
                          c.optional(4), c.optional(5));
}

Results quantized_attention(OnnxCall& c) {
  const Expr total = integer_product(centre(c.context, c.input(0), c.optional(6), -2),
                                     centre(c.context, c.input(1), c.optional(7), -1));
  const Expr real =
      cast(total, DType::f32) * (quantization_parameter(c, 3) * quantization_parameter(c, 4));
  return attend_projected(c, cast(real, c.input(2).dtype()) + c.input(2), c.optional(5),
                          c.optional(8), {});
}

Results multi_head_attention(OnnxCall& c) {
  if (c.has(8) || c.has(9)) fail("a past that shares the present's buffer is not supported");
  const std::int64_t count = c.get<std::int64_t>("num_heads");
  // What is packed is [batch, length, heads, 2 or 3, width].
  std::vector<Expr> parts;
  for (std::size_t i = 0; i < 3 && c.has(i); ++i) {
    if (c.input(i).rank() != 5) parts.push_back(c.input(i));
    for (const Expr part : c.input(i).rank() == 5 ? unstack(c.input(i), 3) : Sequence())
      parts.push_back(flatten(part, 2, 4));
  }
  if (parts.size() != 3) fail("it needs a query, a key and a value");
  Size start;
  for (Expr& part : parts) {
    // Keys and values that come as heads have had their bias.
    if (c.has(3) && part.rank() == 3) {
      part = part + narrow(c.input(3), 0, start, part.size(2));
      start = start + part.size(2);
    }
    part = split_heads(part, count);
  }
  const Heads heads{parts[0], c.has(6) ? cat({c.input(6), parts[1]}, 2) : parts[1],
                    c.has(7) ? cat({c.input(7), parts[2]}, 2) : parts[2]};
  return std::vector{
      attend(c, heads, c.optional(4), c.optional(5), c.has(6) ? c.input(6).size(2) : 0), heads.key,
      heads.value};
}

/// Turns the first `pairs` pairs of each head. `places` is [batch, length], and the tables of
/// cosines and sines are the inputs from `tables` on.
Expr rotate_heads(OnnxCall& c, Expr x, Expr places, std::size_t tables, const Size& pairs,
                  bool interleaved) {
  const auto table = [&](std::size_t i) {
    c.context.freeze(c.input(i));
    return unsqueeze(take(narrow(c.input(i), 1, 0, pairs), 0, places), -3);
  };
  const Expr cosine = table(tables);
  const Expr sine = table(tables + 1);
  const int side = interleaved ? 4 : 3;
  const Expr turning =
      regroup(narrow(x, 3, 0, 2 * pairs), 3, 4, interleaved ? Shape{pairs, 2} : Shape{2, pairs});
  const Expr a = select(turning, side, 0);
  const Expr b = select(turning, side, 1);
  const Expr turned = flatten(stack({a * cosine - b * sine, b * cosine + a * sine}, side), 3, 5);
  return cat({turned, narrow(x, 3, 2 * pairs, x.size(3) - 2 * pairs)}, 3);
}

Results rotary_embedding(OnnxCall& c) {
  refuse_flags(c, {"is_packed_batching"});
  c.ignore("scale");  // onnxruntime reads it and does not use it
  const std::int64_t turned = c.integer("rotary_embedding_dim", 0);
  const Size pairs = turned > 0 ? turned / 2 : c.input(2).size(1);
  std::int64_t count = c.integer("num_heads", 0);
  if (count == 0) count = fixed(c.context, floor_div(c.input().size(-1), 2 * pairs));
  const Expr x = split_heads(c.input(), count);
  Expr places = cast(c.input(1), DType::i64);
  if (product(places.shape()) == 1) places = reshape(places, {1, 1}) + arange(c.context, x.size(2));
  const Expr y = rotate_heads(c, x, places, 2, pairs, c.flag("interleaved"));
  return c.input().rank() == 3 ? merge_heads(y) : y;
}

/// A cache of `length` places: each sample's first `kept` are the past's, then come the new ones,
/// and then zeros.
Expr updated_cache(Expr past, Expr fresh, Expr kept, const Size& length) {
  const Expr all = pad(cat({past, fresh}, 2), 2, 0, 1);
  const Expr place = along(arange(*past.builder, length), 2, 4);
  const Expr later = pointwise("minimum", {place - kept + scalar_like(kept, past.size(2)),
                                           scalar_like(kept, all.size(2) - 1)});
  Shape shape = all.shape();
  shape[2] = length;
  return gather(all, 2, broadcast_to(where(lt(place, kept), place, later), shape));
}

/// With a cap on the scores, or with a sink that takes a share and has no value.
Expr capped_weights(OnnxCall& c, const Heads& heads, const AttentionOptions& options) {
  const Expr key = repeat_heads(heads.key, heads.query.size(1));
  Expr scores = matmul(widened(heads.query) * *options.scale, transpose(widened(key), 2, 3));
  if (const double cap = c.number("softcap", 0); cap > 0)
    scores = pointwise("tanh", {scores / cap}) * cap;
  scores = scores + additive(*options.mask, scores);
  if (c.has(11) || c.integer("smooth_softmax", 0) == 1) {
    Shape shape = scores.shape();
    shape[3] = 1;
    const Expr sink = c.has(11) ? along(widened(c.input(11)), 1, 4) : scalar_like(scores, 0);
    scores = cat({scores, broadcast_to(sink, shape)}, 3);
  }
  return cast(narrow(softmax(scores, 3), 3, 0, key.size(2)), key.dtype());
}

Heads grouped_heads(OnnxCall& c) {
  const std::int64_t queries = c.get<std::int64_t>("num_heads");
  const std::int64_t keys = c.get<std::int64_t>("kv_num_heads");
  if (c.has(1))
    return {split_heads(c.input(0), queries), split_heads(c.input(1), keys),
            split_heads(c.input(2), keys)};
  const Expr packed = split_heads(c.input(), fixed(c.context, Size(keys) * 2 + queries));
  const std::vector<Expr> parts = split(packed, 1, {queries, keys, keys});
  return {parts[0], parts[1], parts[2]};
}

Results group_query_attention(OnnxCall& c) {
  refuse_flags(c, {"qk_output"});
  if (c.has(12) || c.has(13)) fail("a quantised cache is not supported");
  c.choice("k_quant_type", {"NONE"});
  c.choice("v_quant_type", {"NONE"});
  Heads heads = grouped_heads(c);
  const Size length = heads.query.size(2);
  const Size total =
      c.context.read_size(cast(reshape(c.input(6), {}), DType::i64), c.context.hint(length));
  // A first prompt may be padded at its end. Otherwise each sample's new tokens are its last.
  const Expr ends = along(cast(c.input(5), DType::i64), 0, 4) + 1.0;
  const Expr kept = where(is_positive(c.context, total - length), ends - scalar_like(ends, length),
                          scalar_like(ends, 0));
  const Expr place = kept + positions(heads.query, 2);
  const bool interleaved = c.flag("rotary_interleaved");
  if (c.flag("do_rotary")) {
    const Expr places = c.has(9) ? cast(c.input(9), DType::i64) : squeeze(place, {1, 3});
    for (Expr* x : {&heads.query, &heads.key})
      *x = rotate_heads(c, *x, places, 7, c.input(7).size(1), interleaved);
  }
  if (c.has(3)) {
    const Size room = max(total, c.input(3).size(2));
    heads.key = updated_cache(c.input(3), heads.key, kept, room);
    heads.value = updated_cache(c.input(4), heads.value, kept, room);
  }
  const Expr key_place = arange(c.context, heads.key.size(2));
  Expr mask = le(key_place, place);
  if (const std::int64_t window = c.integer("local_window_size", -1); window >= 0)
    mask = pointwise("logical_and", {mask, lt(place - value_of(c.context, window), key_place)});
  if (c.has(10))
    mask = additive(mask, heads.query) + crop_or_pad(c.input(10), 3, heads.key.size(2));

  const AttentionOptions options{
      .scale = score_scale(c, heads.query), .mask = mask, .grouped = true};
  const bool is_smooth = c.integer("smooth_softmax", 0) == 1;
  const Expr shares = c.number("softcap", 0) > 0 || is_smooth || c.has(11)
                          ? capped_weights(c, heads, options)
                          : attention_weights(heads.query, heads.key, options);
  const Expr y = matmul(shares, repeat_heads(heads.value, heads.query.size(1)));
  return std::vector{merge_heads(y), heads.key, heads.value};
}

}  // namespace

void add_onnx_fused_attention(OnnxTable& t) {
  t.insert({{"com.microsoft::Attention", self_attention},
            {"com.microsoft::QAttention", quantized_attention},
            {"com.microsoft::MultiHeadAttention", multi_head_attention},
            {"com.microsoft::GroupQueryAttention", group_query_attention},
            {"com.microsoft::RotaryEmbedding", rotary_embedding}});
}

}  // namespace koila
