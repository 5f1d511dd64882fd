#include "tools/driver/train/sample_order.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "runtime/support/fail.h"

namespace koila {
namespace {

/// std::shuffle differs between standard libraries, and a run may be resumed by another build.
void shuffle(Samples& samples, std::uint64_t seed, std::uint64_t stream) {
  std::seed_seq words{seed, seed >> 32, stream, stream >> 32};
  std::mt19937_64 random(words);
  for (std::size_t left = samples.size(); left > 1; --left) {
    std::swap(samples[left - 1], samples[random() % left]);
  }
}

}  // namespace

DataSplit split_samples(std::int64_t count, double share, std::uint64_t seed) {
  Samples rows(count);
  std::iota(rows.begin(), rows.end(), 0);
  if (share == 0) return {std::move(rows), {}};

  const std::int64_t held = std::llround(share * static_cast<double>(count));
  if (held < 1 || held >= count) {
    fail("--hold-out ", share, " of ", count, " samples leaves none for ",
         held < 1 ? "validation" : "training");
  }
  shuffle(rows, seed, 0);
  DataSplit split{{rows.begin() + held, rows.end()}, {rows.begin(), rows.begin() + held}};
  std::ranges::sort(split.training);
  std::ranges::sort(split.held_out);
  return split;
}

Samples epoch_order(Samples samples, const Recipe& recipe, std::int64_t epoch) {
  if (recipe.shuffle) shuffle(samples, recipe.seed, epoch + 1);
  return samples;
}

}  // namespace koila
