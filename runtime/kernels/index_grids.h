#pragma once

// The grid kernels that follow indices. `along` runs over the index's dimension.

#include <array>
#include <cstdint>

#include "runtime/kernels/grid.h"
#include "runtime/kernels/loops.h"

namespace koila {

/// A dense array, which has an element for each item, and a table that the indices point into.
struct Indexing {
  enum Operand : std::uint8_t { kDense, kTable, kIndex };
  std::array<void*, 3> data{};
  std::array<DType, 3> dtypes{};
  Nest<3> outer;
  std::array<std::int64_t, 3> along{};  // strides
  std::array<std::int64_t, 3> inner{};
  std::int64_t table_size = 0;
  const void* weights = nullptr;  // laid out like the index
  std::int64_t taps = 1;
};

/// The start of a strip in each array. The table's is at index 0.
template <class Dense, class Table, class Index = std::int64_t>
struct IndexedStrip {
  KOILA_SHARED IndexedStrip(const Indexing& of, const Strip& strip) {
    auto offsets = offsets_at(of.outer, strip.outer);
    for (int i = 0; i < 3; ++i) {
      offsets[i] +=
          (strip.first * of.inner[i]) + (i == Indexing::kTable ? 0 : strip.along * of.along[i]);
    }
    dense = static_cast<Dense*>(of.data[Indexing::kDense]) + offsets[Indexing::kDense];
    table = static_cast<Table*>(of.data[Indexing::kTable]) + offsets[Indexing::kTable];
    index = static_cast<const Index*>(of.data[Indexing::kIndex]) + offsets[Indexing::kIndex];
  }

  Dense* dense;
  Table* table;
  const Index* index;
};

/// Calls visit(i, dense offset, table offset). The usual strides get a loop that vectorises.
template <class Visitor>
KOILA_SHARED void for_each_lane(const Indexing& of, int count, const Visitor& visit) {
  const std::int64_t dense = of.inner[Indexing::kDense];
  const std::int64_t table = of.inner[Indexing::kTable];
  if (dense == 1 && table == 1) {
    for (int i = 0; i < count; ++i) {
      visit(i, i, i);
    }
  } else {
    for (int i = 0; i < count; ++i) {
      visit(i, i * dense, i * table);
    }
  }
}

/// Copies from the table, by an index for each strip or for each element.
struct Gather : Indexing {
  template <class Visitor>
  void with_types(const Visitor& visit) const {
    visit_width(dtypes[kDense], visit);
  }

  template <int Lanes, class T>
  KOILA_SHARED void run(const Strip& strip) const {
    const IndexedStrip<T, const T> at(*this, strip);
    if (inner[kIndex] != 0) {
      for_each_lane(*this, strip.count, [&](int i, std::int64_t to, std::int64_t from) {
        const std::int64_t index = at.index[i * inner[kIndex]];
        const bool valid = in_range(index, table_size, strip.fault);
        at.dense[to] = valid ? at.table[(index * along[kTable]) + from] : T{};
      });
    } else if (in_range(*at.index, table_size, strip.fault)) {
      const T* row = at.table + (*at.index * along[kTable]);
      for_each_lane(*this, strip.count,
                    [&](int, std::int64_t to, std::int64_t from) { at.dense[to] = row[from]; });
    }
  }
};

/// A weighted sum of the table's slices.
struct Blend : Indexing {
  template <class Visitor>
  void with_types(const Visitor& visit) const {
    visit_floating(dtypes[kDense], visit);
  }

  template <int Lanes, class T>
  KOILA_SHARED void run(const Strip& strip) const {
    const IndexedStrip<T, const T> at(*this, strip);
    std::array<Wide<T>, Lanes> sums;  // NOLINT(*-member-init): only `count` are used
    for (int i = 0; i < strip.count; ++i) {
      sums[i] = 0;
    }
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      if (in_range(at.index[tap], table_size, strip.fault)) {
        const T* row = at.table + (at.index[tap] * along[kTable]);
        const auto weight =
            convert_to<Wide<T>>(static_cast<const T*>(weights)[(strip.along * taps) + tap]);
        for_each_lane(*this, strip.count, [&](int i, std::int64_t, std::int64_t from) {
          sums[i] += weight * convert_to<Wide<T>>(row[from]);
        });
      }
    }
    for_each_lane(*this, strip.count, [&](int i, std::int64_t to, std::int64_t) {
      at.dense[to] = convert_to<T>(sums[i]);
    });
  }
};

/// Adds each dense strip to slices of the table: the transpose of Blend.
struct Spread : Indexing {
  template <class Visitor>
  void with_types(const Visitor& visit) const {
    visit_floating(dtypes[kDense], [&](auto zero) {
      dtypes[kTable] == dtypes[kDense] ? visit(zero, zero) : visit(zero, Wide<decltype(zero)>{});
    });
  }

  template <int Lanes, class T, class Table>
  KOILA_SHARED void run(const Strip& strip) const {
    const IndexedStrip<const T, Table> at(*this, strip);
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      if (in_range(at.index[tap], table_size, strip.fault)) {
        Table* row = at.table + (at.index[tap] * along[kTable]);
        const auto weight =
            weights == nullptr
                ? Wide<T>{1}
                : convert_to<Wide<T>>(static_cast<const T*>(weights)[(strip.along * taps) + tap]);
        for_each_lane(*this, strip.count, [&](int, std::int64_t from, std::int64_t to) {
          add_to(row + to, weight * convert_to<Wide<T>>(at.dense[from]));
        });
      }
    }
  }
};

/// Adds each dense element to the table, by an index of its own.
struct ScatterAdd : Indexing {
  template <class Visitor>
  void with_types(const Visitor& visit) const {
    const auto with_index = [&](auto zero) {
      dtypes[kIndex] == DType::i32 ? visit(zero, std::int32_t{}) : visit(zero, std::int64_t{});
    };
    if (is_floating(dtypes[kDense])) {
      visit_floating(dtypes[kDense], with_index);
    } else {
      dtypes[kDense] == DType::i32 ? with_index(std::int32_t{}) : with_index(std::int64_t{});
    }
  }

  template <int Lanes, class T, class Index>
  KOILA_SHARED void run(const Strip& strip) const {
    const IndexedStrip<const T, T, Index> at(*this, strip);
    for_each_lane(*this, strip.count, [&](int i, std::int64_t from, std::int64_t to) {
      const std::int64_t index = at.index[i * inner[kIndex]];
      if (in_range(index, table_size, strip.fault)) {
        add_to(at.table + (index * along[kTable]) + to, convert_to<Wide<T>>(at.dense[from]));
      }
    });
  }
};

}  // namespace koila
