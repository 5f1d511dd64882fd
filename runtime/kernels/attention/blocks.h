#pragma once

// Cuts attention into the blocks that ATen's kernels take, and chooses a kernel for each.

#include <cstdint>
#include <vector>

#include "runtime/kernels/attention/key_ranges.h"

namespace koila::attention {

enum class Pattern : std::uint8_t {
  full,    // every query sees every key
  causal,  // the last query sees every key, and each earlier one sees one fewer
  masked,  // anything else, which takes a mask in memory
};

struct Block {
  Range samples;
  Range queries;
  Range keys;  // empty if these queries see nothing
  Pattern pattern = Pattern::full;
  bool first = true;  // no earlier block has these queries
  bool operator==(const Block&) const = default;
};

struct Extents {
  std::int64_t samples = 0;
  std::int64_t heads = 0;  // of queries
  std::int64_t queries = 0;
  std::int64_t keys = 0;
  std::int64_t mask_heads = 1;   // how many of the heads have masks of their own
  std::int64_t most_scores = 0;  // in one block's mask
  bool always_masked = false;
};

/// Blocks that hold each pair of a query and a key that it sees, once.
std::vector<Block> blocks_of(const Extents& extents, const KeyRanges& ranges);

enum class Kernel : std::uint8_t { flash, efficient, products };

struct Conditions {
  int capability = 0;  // 75 for sm_75, and 0 for the CPU
  DType dtype = DType::f32;
  std::int64_t key_width = 0;
  std::int64_t value_width = 0;
  Pattern pattern = Pattern::full;
  bool backward = false;
  bool bias_gradient = false;
};

/// The fastest kernel whose conditions hold, as ATen's sdp_utils.cpp states them.
Kernel kernel_for(const Conditions& conditions);

}  // namespace koila::attention
