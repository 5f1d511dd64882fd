#include "compiler/ops/scaled_attention.h"

#include <cmath>

#include "runtime/support/fail.h"

namespace koila {
namespace {

double default_scale(Expr query) {
  const std::int64_t width = query.builder->hint(query.size(-1));
  query.builder->require_equal(query.size(-1), width);
  return 1 / std::sqrt(static_cast<double>(width));
}

}  // namespace

Expr attention_weights(Expr query, Expr key, const AttentionOptions& options) {
  Builder& builder = *query.builder;
  if (options.grouped) key = repeat_heads(key, query.size(-3));
  // Scores that were rounded to 16 bits would be off by more than their exponentials can bear.
  const DType given = query.dtype();
  query = cast(query, accumulator_type(given));
  key = cast(key, accumulator_type(key.dtype()));
  const double scale = options.scale ? *options.scale : default_scale(query);
  Expr scores = matmul(query * scale, transpose(key, -1, -2));
  const auto additive = [&](Expr mask) {
    return mask.dtype() == DType::boolean
               ? where(mask, scalar_like(query, 0.0), scalar_like(query, -HUGE_VAL))
               : cast(mask, query.dtype());
  };
  if (options.causal) {
    scores = scores + additive(le(arange(builder, scores.size(-1)),
                                  unsqueeze(arange(builder, scores.size(-2)), 1)));
  }
  if (options.mask) scores = scores + additive(*options.mask);
  return cast(builder.node("aten::softmax", {scores},
                           {{"dim", Size(scores.rank() - 1)}, {"zero_masked", true}}),
              given);
}

Expr repeat_heads(Expr x, const Size& heads) {
  if (x.size(-3) == heads) return x;
  if (x.size(-3) == 0) fail(x.type(), " has no heads to share");
  const Expr single = unsqueeze(x, -3);
  Shape repeated = single.shape();
  repeated[repeated.size() - 3] = floor_div(heads, x.size(-3));
  Shape shape = x.shape();
  shape[shape.size() - 3] = heads;
  return reshape(expand(single, repeated), shape);
}

}  // namespace koila
