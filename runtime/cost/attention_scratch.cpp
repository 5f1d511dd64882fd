#include "runtime/cost/attention_scratch.h"

#include "runtime/cost/scratch_limits.h"
#include "runtime/plan/machine.h"

namespace koila {
namespace {

/// What the allocator's rounding adds to the blocks that one call of ATen holds at once.
constexpr std::int64_t kCpuPadding = 32 * 64;
constexpr std::int64_t kCudaPadding = 32 * 512;

Size rounded_up(const Size& size, std::int64_t unit) { return ceil_div(size, unit) * unit; }

Size tiled_bytes(const AttentionSizes& sizes) {
  const Shape& scores = sizes.scores;
  const Size rows = min(scores[2] * scores[3], kTileQueries);
  const Size columns = min(rounded_up(scores[4], 16), kTileKeys);
  const Size widths = sizes.key_width + sizes.value_width;
  const Size side =
      min(max(max(rows, columns), max(sizes.key_width, sizes.value_width)), kTileKeys);
  const Size own = (side * (rounded_up(side, kGemmPanel) + kGemmBand)) +
                   ((sizes.backward ? 2 : 1) * rows * (columns + sizes.key_width + widths + 1)) +
                   16;
  const Size work = min(product(scores), 1 << 30) * widths;
  Size bytes = 4 * own * min(threads_symbol(), max(floor_div(work, kProductGrain), 1));
  if (sizes.dtype == DType::f32) return bytes;
  // Each 16-bit operand and result gets a float32 copy.
  const Size all_rows = scores[0] * scores[1] * ((scores[2] * scores[3]) + scores[4]);
  return bytes + (4 * (sizes.backward ? 2 : 1) * all_rows * widths);
}

/// A block holds a few copies of its rows and of its scores, whichever kernel takes it.
Size blocked_bytes(const AttentionSizes& sizes, bool cuda) {
  const Shape& scores = sizes.scores;
  const Size heads = scores[1] * scores[2];
  const Size keys = min(scores[4], kBlockLength);
  const Size lengths = min(scores[3], kBlockLength) + keys;
  const Size one = heads * (lengths + (cuda ? kBlockPadding : 0));
  const Size rows = min(scores[0] * one, max(one, kBlockRows));
  const Size width =
      rounded_up(max(sizes.key_width, sizes.value_width) + (cuda ? 0 : 2), cuda ? 64 : 1);
  const Size at_once = min(scores[0] * heads * min(scores[3], kBlockLength) * keys,
                           max(cuda ? kCudaBlockScores : kCpuBlockScores, rows));
  Size elements = ((sizes.backward ? 6 : 4) * rows * width) + (5 * at_once);
  if (element_bytes(sizes.dtype) == 2) {
    // Sums over several blocks are kept in float32.
    const Size queries = scores[0] * heads * scores[3];
    const Size others = scores[0] * scores[1] * scores[4] * (sizes.key_width + sizes.value_width);
    elements = elements + (sizes.backward ? (queries * sizes.key_width) + others
                                          : queries * sizes.value_width);
  }
  return element_bytes(accumulator_type(sizes.dtype)) * elements;
}

}  // namespace

Size attention_scratch(const AttentionSizes& sizes) {
  const Size ranges = 16 * ((sizes.scores[0] * sizes.scores[3]) + sizes.scores[4]);
  const Size cpu = sizes.dtype == DType::f64 ? blocked_bytes(sizes, false) : tiled_bytes(sizes);
  return ((1 - Size(cuda_symbol())) * (cpu + ranges + kCpuPadding)) +
         (cuda_symbol() * (blocked_bytes(sizes, true) + kCudaPadding));
}

Size merge_attention_scratch(DType dtype, const Shape& total) {
  const Size rows = product(Shape(total.begin(), total.end() - 1));
  return (element_bytes(dtype) * rows * (total.back() + 8)) + kCudaPadding;
}

}  // namespace koila
