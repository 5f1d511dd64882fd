#pragma once

// What ONNX's attention operators share with onnxruntime's.

#include <cstdint>

#include "compiler/ops/math.h"

namespace koila {

/// [batch, length, heads * width] as [batch, heads, length, width], unless it is that already.
Expr split_heads(Expr x, std::int64_t heads);
Expr merge_heads(Expr x);
/// A mask as numbers to add to scores.
Expr additive(Expr mask, Expr like);

}  // namespace koila
