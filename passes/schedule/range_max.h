#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <vector>

namespace koila {

/// A row of numbers that start at 0, as a segment tree: to add to a range of them, or to find the
/// largest, takes logarithmic time.
class RangeMax {
 public:
  explicit RangeMax(std::size_t size)
      : leaves_(std::bit_ceil(size)), added_(2 * leaves_), most_(2 * leaves_) {
    if (size < leaves_) add(size, leaves_ - 1, INT64_MIN / 2);
  }

  /// From `first` to `last`, both included.
  void add(std::size_t first, std::size_t last, std::int64_t amount) {
    const auto add_below = [&](std::size_t node) {
      added_[node] += amount;
      most_[node] += amount;
    };
    for (std::size_t a = first + leaves_, b = last + leaves_ + 1; a < b; a /= 2, b /= 2) {
      if (a % 2 == 1) add_below(a++);
      if (b % 2 == 1) add_below(--b);
    }
    for (std::size_t a = (first + leaves_) / 2, b = (last + leaves_) / 2; a > 0; a /= 2, b /= 2) {
      most_[a] = added_[a] + std::max(most_[2 * a], most_[(2 * a) + 1]);
      most_[b] = added_[b] + std::max(most_[2 * b], most_[(2 * b) + 1]);
    }
  }

  [[nodiscard]] std::int64_t at(std::size_t position) const {
    std::int64_t total = 0;
    for (std::size_t node = position + leaves_; node > 0; node /= 2) total += added_[node];
    return total;
  }

  /// The first position that has the largest number.
  [[nodiscard]] std::size_t argmax() const {
    std::size_t node = 1;
    while (node < leaves_) node = (2 * node) + (most_[2 * node] < most_[(2 * node) + 1] ? 1 : 0);
    return node - leaves_;
  }

 private:
  std::size_t leaves_;
  std::vector<std::int64_t> added_;  // to all the leaves below a node
  std::vector<std::int64_t> most_;   // among those leaves, without what was added higher up
};

}  // namespace koila
