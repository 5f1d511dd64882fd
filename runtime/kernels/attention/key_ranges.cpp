#include "runtime/kernels/attention/key_ranges.h"

#include <algorithm>

#include "runtime/kernels/cpu/host.h"

namespace koila::attention {

KeyRanges::KeyRanges(std::span<const Limit> limits, std::int64_t samples, std::int64_t queries,
                     std::int64_t keys)
    : queries_(queries), all_{0, keys} {
  if (limits.empty() || samples * queries * keys == 0) return;
  ranges_ = cpu::allocate(samples * queries * static_cast<std::int64_t>(sizeof(Range)));
  const std::span ranges(static_cast<Range*>(ranges_.get()), samples * queries);
  std::ranges::fill(ranges, all_);

  // The least entry up to each key, and from each key on. Both are sorted, so they can be searched.
  const Scratch room = cpu::allocate(2 * keys * 8);
  const std::span before(static_cast<std::int64_t*>(room.get()), keys);
  const std::span after(before.data() + keys, keys);
  for (const Limit& limit : limits) {
    for (std::int64_t sample = 0; sample < samples; ++sample) {
      const auto key = [&](std::int64_t j) { return entry(limit.keys, sample, j); };
      for (std::int64_t j = 0, least = INT64_MAX; j < keys; ++j)
        before[j] = least = std::min(least, key(j));
      for (std::int64_t j = keys, least = INT64_MAX; j-- > 0;) {
        after[j] = least = std::min(least, key(j));
        has_holes_ = has_holes_ || key(j) > std::max(before[j], least);
      }
      for (std::int64_t i = 0; i < queries; ++i) {
        const std::int64_t most = entry(limit.queries, sample, i);
        const auto first = std::ranges::lower_bound(before, most, std::greater<>());
        const auto last = std::ranges::upper_bound(after, most);
        Range& range = ranges[(sample * queries) + i];
        range = {std::max(range.first, first - before.begin()),
                 std::min(range.last, last - after.begin())};
        if (range.size() <= 0) range = {};
      }
    }
  }
}

Range KeyRanges::of(std::int64_t sample, Range queries) const {
  Range hull;
  for (std::int64_t i = queries.first; i < queries.last; ++i) {
    const Range own = of(sample, i);
    if (own.size() == 0) continue;
    hull = hull.size() == 0 ? own
                            : Range{std::min(hull.first, own.first), std::max(hull.last, own.last)};
  }
  return hull;
}

}  // namespace koila::attention
