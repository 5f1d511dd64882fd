#pragma once

// What attention's kernels hold beside their arguments, and the block sizes that this follows from.

#include <cstdint>

#include "runtime/shape/dtype.h"
#include "runtime/shape/size.h"

namespace koila {

/// A CPU thread's tile of scores. With the gradient's second tile, it stays in the second cache.
constexpr std::int64_t kTileQueries = 144;
constexpr std::int64_t kTileKeys = 256;

/// One call of ATen takes at most so many queries and keys. It takes as many samples as keep their
/// rows under kBlockRows, when each head counts kBlockPadding more for the kernels' rounding.
constexpr std::int64_t kBlockLength = 8192;
constexpr std::int64_t kBlockRows = std::int64_t{1} << 18U;
constexpr std::int64_t kBlockPadding = 256;
/// The most scores or elements of a mask that are made at once, unless one query has more.
constexpr std::int64_t kCpuBlockScores = std::int64_t{1} << 16U;
constexpr std::int64_t kCudaBlockScores = std::int64_t{1} << 23U;

/// A bias this low leaves a key no share, unless all the query's keys have one as low.
constexpr double kGatedBias = -1e4;

struct AttentionSizes {
  DType dtype = DType::f32;
  Shape scores;  // [batch, heads, group, queries, keys]
  Size key_width;
  Size value_width;
  bool backward = false;
};

Size attention_scratch(const AttentionSizes& sizes);
Size merge_attention_scratch(DType dtype, const Shape& total);

}  // namespace koila
