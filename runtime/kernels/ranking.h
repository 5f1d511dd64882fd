#pragma once

// The order that top-k uses, and the work on one row that both devices share.

#include <cstdint>

#include "runtime/kernels/grid.h"
#include "runtime/kernels/loops.h"

namespace koila {

/// NaN counts as the largest number.
template <class T>
KOILA_SHARED bool beats(T a, T b, bool largest) {
  const auto high = convert_to<Wide<T>>(largest ? a : b);
  const auto low = convert_to<Wide<T>>(largest ? b : a);
  return !(high <= low) && !is_nan(low);
}

/// The best entries so far, as a heap with the worst on top. It lives in the outputs themselves.
template <class T>
class Ranking {
 public:
  KOILA_SHARED Ranking(T* values, std::int64_t* indices, std::int64_t size, bool largest)
      : values_(values), indices_(indices), size_(size), largest_(largest) {}

  /// Starts with the first entries of the row.
  KOILA_SHARED void start(const T* row) {
    for (std::int64_t at = size_; at-- > 0;) {
      sink(at, size_, row[at], at);
    }
  }

  [[nodiscard]] KOILA_SHARED T worst() const { return values_[0]; }

  /// Indices must rise from one offer to the next, so that a tie stays with the lower one.
  KOILA_SHARED void offer(T value, std::int64_t index) {
    if (beats(value, worst(), largest_)) {
      sink(0, size_, value, index);
    }
  }

  /// Puts the best first. The heap is gone afterwards.
  KOILA_SHARED void sort() {
    for (std::int64_t last = size_ - 1; last > 0; --last) {
      const T value = values_[last];
      const std::int64_t index = indices_[last];
      move(last, 0);
      sink(0, last, value, index);
    }
  }

 private:
  [[nodiscard]] KOILA_SHARED bool is_worse(std::int64_t at, T value, std::int64_t index) const {
    return beats(value, values_[at], largest_) ||
           (!beats(values_[at], value, largest_) && index < indices_[at]);
  }

  KOILA_SHARED void move(std::int64_t to, std::int64_t from) {
    values_[to] = values_[from];
    indices_[to] = indices_[from];
  }

  KOILA_SHARED void sink(std::int64_t at, std::int64_t end, T value, std::int64_t index) {
    for (std::int64_t child = (2 * at) + 1; child < end; child = (2 * at) + 1) {
      if (child + 1 < end && is_worse(child + 1, values_[child], indices_[child])) {
        ++child;
      }
      if (!is_worse(child, value, index)) {
        break;
      }
      move(at, child);
      at = child;
    }
    values_[at] = value;
    indices_[at] = index;
  }

  T* values_;
  std::int64_t* indices_;
  std::int64_t size_;
  bool largest_;
};

/// Like visit_dtype, for the types that have an order.
template <class Visitor>
void visit_ordered(DType dtype, const Visitor& visit) {
  visit_dtype(dtype, [&](auto zero) {
    if constexpr (!std::is_same_v<decltype(zero), Boolean>) {
      visit(zero);
    }
  });
}

/// A grid kernel over [row, 1, 1]. It merges a later, sorted part into a sorted row, in place.
struct MergeTopk {
  enum Operand : std::uint8_t { kValues, kIndices, kPartValues, kPartIndices };
  std::array<void*, 4> data{};
  std::array<std::int64_t, 4> strides{};
  Nest<4> rows;
  DType dtype = DType::f32;
  std::int64_t size = 0;
  std::int64_t part_size = 0;
  std::int64_t seen = 0;
  bool largest = false;

  template <class Visitor>
  void with_types(const Visitor& visit) const {
    visit_ordered(dtype, visit);
  }

  template <int Lanes, class T>
  KOILA_SHARED void run(const Strip& strip) const {
    const auto offsets = offsets_at(rows, strip.outer);
    const auto value = [&](int of, std::int64_t at) -> T& {
      return static_cast<T*>(data[of])[offsets[of] + (at * strides[of])];
    };
    const auto index = [&](int of, std::int64_t at) -> std::int64_t& {
      return static_cast<std::int64_t*>(data[of])[offsets[of] + (at * strides[of])];
    };
    // From the back, so that no entry is overwritten before it has moved.
    std::int64_t old = seen < size ? seen : size;
    for (std::int64_t fresh = part_size; fresh > 0;) {
      const std::int64_t place = old + fresh - 1;
      const bool old_is_last =
          old > 0 && beats(value(kPartValues, fresh - 1), value(kValues, old - 1), largest);
      --(old_is_last ? old : fresh);
      if (place < size) {
        value(kValues, place) = old_is_last ? value(kValues, old) : value(kPartValues, fresh);
        index(kIndices, place) =
            old_is_last ? index(kIndices, old) : index(kPartIndices, fresh) + seen;
      }
    }
  }
};

}  // namespace koila
