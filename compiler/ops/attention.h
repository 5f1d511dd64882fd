#pragma once

// Attention as one operator. Its tensors are [batch, heads, group, length, width], where the heads
// of queries in a group share one head of keys and values.

#include <optional>
#include <vector>

#include "compiler/ir/operator.h"

namespace koila {

/// Hides key j from query i unless keys[j] <= queries[i]. Both are i64, so a causal mask, a window,
/// padding and packed sequences all take memory that is linear in the length, and a chunk needs no
/// word of where it starts.
struct Limit {
  Expr keys;     // [batch or 1, 1, 1, 1, keys]
  Expr queries;  // [batch or 1, 1, 1, queries or 1, 1]
};

/// softmax((gate ? scale * query key^T : 0) + bias) value, over the keys that no limit hides.
struct Attention {
  Expr query;
  Expr key;  // this and the value have a group of 1
  Expr value;
  double scale = 1;
  /// These two broadcast to the scores, but not along the keys. The bias has the accumulator's
  /// type, and is at most kGatedBias wherever the gate is false.
  std::optional<Expr> bias;
  std::optional<Expr> gate;
  std::vector<Limit> limits;
  bool zero_masked = false;  // a query that sees no key gets zeros, and else NaN
};

Expr attention(const Attention& operands);

}  // namespace koila
