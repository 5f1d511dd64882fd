#pragma once

// Which keys each query can see, by attention's limits.

#include <cstdint>
#include <memory>
#include <span>

#include "runtime/kernels/array.h"

namespace koila::attention {

/// [first, last)
struct Range {
  std::int64_t first = 0;
  std::int64_t last = 0;

  [[nodiscard]] std::int64_t size() const { return last - first; }
  bool operator==(const Range&) const = default;
};

/// Hides key j from query i unless keys[j] <= queries[i]. Both are i64 on the host, as
/// [samples, length].
struct Limit {
  Array keys;
  Array queries;
};

inline std::int64_t entry(const Array& side, std::int64_t sample, std::int64_t position) {
  return static_cast<const std::int64_t*>(
      side.data)[(sample * side.strides[0]) + (position * side.strides[1])];
}

class KeyRanges {
 public:
  KeyRanges(std::span<const Limit> limits, std::int64_t samples, std::int64_t queries,
            std::int64_t keys);

  /// The least range that holds all the keys that a query sees: {0, 0} if it sees none.
  [[nodiscard]] Range of(std::int64_t sample, std::int64_t query) const {
    return ranges_ ? static_cast<const Range*>(ranges_.get())[(sample * queries_) + query] : all_;
  }
  /// The same for a run of queries.
  [[nodiscard]] Range of(std::int64_t sample, Range queries) const;
  /// True if a range may hold hidden keys too.
  [[nodiscard]] bool has_holes() const { return has_holes_; }

 private:
  std::int64_t queries_;
  Range all_;
  std::shared_ptr<void> ranges_;
  bool has_holes_ = false;
};

}  // namespace koila::attention
