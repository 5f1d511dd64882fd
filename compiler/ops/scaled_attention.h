#pragma once

// Scaled dot-product attention, spelled out. This is the decomposition of koila::attention, and
// passes/transform/fuse_attention.h puts that operator in its place wherever a kernel can run it.

#include <optional>

#include "compiler/ops/math.h"

namespace koila {

struct AttentionOptions {
  std::optional<double> scale;  // by default, 1 / sqrt(the queries' width)
  std::optional<Expr> mask;     // true where a key is seen, or a number to add to its score
  bool causal = false;          // query i sees the keys up to i
  bool grouped = false;         // several heads of queries share each head of keys
};

/// Each key's share for each query, as [..., queries, keys]. A query that sees no key gets zeros.
Expr attention_weights(Expr query, Expr key, const AttentionOptions& options);

/// Repeats each head of x, which is [..., heads, length, width], until there are so many.
Expr repeat_heads(Expr x, const Size& heads);

}  // namespace koila
