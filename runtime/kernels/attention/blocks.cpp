#include "runtime/kernels/attention/blocks.h"

#include <algorithm>

#include "runtime/cost/attention_scratch.h"

namespace koila::attention {
namespace {

using Index = std::int64_t;

/// A regular run of fewer queries is not worth a call of its own.
constexpr Index kShortestRun = 64;
/// A masked block computes all the keys that any of its queries sees, so it takes few queries.
constexpr Index kMaskedQueries = 512;

/// The longest full or causal block that starts at a query.
Block regular_run(const KeyRanges& ranges, Range samples, Index start, Index end) {
  const auto seen = [&](Index query) { return ranges.of(samples.first, query); };
  const Range first = seen(start);
  const bool grows =
      start + 1 < end && first.size() > 0 && seen(start + 1) == Range{first.first, first.last + 1};
  const auto follows = [&](Index query) {
    return seen(query) == Range{first.first, first.last + (grows ? query - start : 0)};
  };
  Index last = start + 1;
  while (last < end && follows(last)) ++last;
  return {samples, {start, last}, seen(last - 1), grows ? Pattern::causal : Pattern::full};
}

/// For samples whose queries see the same ranges.
void add_blocks(const Extents& extents, const KeyRanges& ranges, Range samples,
                std::vector<Block>& blocks) {
  const Index per_query =
      samples.size() * extents.mask_heads * std::min(extents.keys, kBlockLength);
  const Index masked = std::clamp<Index>(extents.most_scores / per_query, 1, kMaskedQueries);
  for (Index start = 0; start < extents.queries; start = blocks.back().queries.last) {
    Block block =
        regular_run(ranges, samples, start, std::min(start + kBlockLength, extents.queries));
    if (extents.always_masked || ranges.has_holes() ||
        block.queries.size() < std::min(kShortestRun, extents.queries - start)) {
      block.queries = {start, std::min(start + masked, extents.queries)};
      block.keys = ranges.of(samples.first, block.queries);
      block.pattern = Pattern::masked;
    }
    // From the end, so that the diagonal lies in the first part.
    const Range keys = block.keys;
    do {
      block.keys.first = std::max(keys.first, block.keys.last - kBlockLength);
      blocks.push_back(block);
      block.keys.last = block.keys.first;
      block.first = false;
      if (block.pattern == Pattern::causal) block.pattern = Pattern::full;
    } while (block.keys.last > keys.first);
  }
}

}  // namespace

std::vector<Block> blocks_of(const Extents& extents, const KeyRanges& ranges) {
  const Index rows = extents.heads * (std::min(extents.queries, kBlockLength) +
                                      std::min(extents.keys, kBlockLength) + kBlockPadding);
  const auto alike = [&](Index a, Index b) {
    for (Index query = 0; query < extents.queries; ++query) {
      if (ranges.of(a, query) != ranges.of(b, query)) return false;
    }
    return true;
  };
  std::vector<Block> blocks;
  for (Range samples; samples.first < extents.samples; samples.first = samples.last) {
    const Index end = std::min(samples.first + (kBlockRows / rows), extents.samples);
    samples.last = samples.first + 1;
    while (samples.last < end && alike(samples.first, samples.last)) ++samples.last;
    add_blocks(extents, ranges, samples, blocks);
  }
  return blocks;
}

Kernel kernel_for(const Conditions& c) {
  const bool half = element_bytes(c.dtype) == 2;
  const auto aligned = [&](Index unit) {
    return c.key_width % unit == 0 && c.value_width % unit == 0;
  };
  if (c.capability < 75 || c.capability > 121 || c.dtype == DType::f64 || c.bias_gradient ||
      (c.dtype == DType::bf16 && c.capability < 80)) {
    return Kernel::products;
  }
  // These GPUs have too little shared memory for the backward kernel of one range of widths.
  const bool small = (c.capability >= 86 && c.capability <= 89) || c.capability >= 120;
  const bool too_wide =
      c.key_width > 256 || (c.backward && small && c.key_width > 192 && c.key_width <= 224);
  if (half && c.capability >= 80 && c.pattern != Pattern::masked && aligned(8) &&
      c.key_width == c.value_width && !too_wide) {
    return Kernel::flash;
  }
  return aligned(half ? 8 : 4) ? Kernel::efficient : Kernel::products;
}

}  // namespace koila::attention
