// The loops that bring a tile in, write it out, or fold it into totals.

#include <array>

#include "runtime/kernels/cpu/reduce_run.h"
#include "runtime/kernels/cpu/tile_loops.h"
#include "runtime/kernels/cpu/vectorised.h"
#include "runtime/kernels/element.h"

namespace koila::cpu {
namespace {

template <class T>
constexpr bool kCommon = std::is_same_v<T, float> || kIsHalf<T> || std::is_same_v<T, Boolean>;

template <class To, class From>
void copy_tile(void* to, TileStrides to_strides, const void* from, TileStrides from_strides,
               TileShape shape) {
  for (int row = 0; row < shape.rows; ++row) {
    To* target = static_cast<To*>(to) + (row * to_strides.row);
    const From* source = static_cast<const From*>(from) + (row * from_strides.row);
    if (to_strides.column == 1 && from_strides.column == 1) {
#pragma GCC ivdep
      for (int i = 0; i < shape.columns; ++i) {
        target[i] = convert_to<To>(source[i]);
      }
    } else if (to_strides.column == 1 && from_strides.column == 0) {
      const To value = convert_to<To>(*source);
      for (int i = 0; i < shape.columns; ++i) {
        target[i] = value;
      }
    } else {
      for (int i = 0; i < shape.columns; ++i) {
        target[i * to_strides.column] = convert_to<To>(source[i * from_strides.column]);
      }
    }
  }
}

template <class T, ReduceOp Kind>
void reduce_each_row(void* totals, const void* value, TileShape shape) {
  for (int row = 0; row < shape.rows; ++row) {
    const T* values = static_cast<const T*>(value) + (row * shape.columns);
    Total<T>& total = static_cast<Total<T>*>(totals)[row];
    total = combine<Total<T>>(Kind, total,
                              reduce_run<Kind, T>(shape.columns, [&](int i) { return values[i]; }));
  }
}

template <class T, ReduceOp Kind>
void reduce_each_column(void* totals, const void* value, TileShape shape) {
  constexpr int kLanes = 16;
  auto* out = static_cast<Total<T>*>(totals);
  const T* values = static_cast<const T*>(value);
  int first = 0;
  // A tile's few rows meet in the compute type, so that the totals are touched only once.
  for (; shape.rows > 1 && first + kLanes <= shape.columns; first += kLanes) {
    std::array<T, kLanes> lanes{};
    lanes.fill(identity_of<T>(Kind));
    for (int row = 0; row < shape.rows; ++row) {
#pragma omp simd
      for (int i = 0; i < kLanes; ++i) {
        lanes[i] = combine(Kind, lanes[i], values[(row * shape.columns) + first + i]);
      }
    }
#pragma omp simd
    for (int i = 0; i < kLanes; ++i) {
      out[first + i] = combine<Total<T>>(Kind, out[first + i], lanes[i]);
    }
  }
  for (int row = 0; first < shape.columns && row < shape.rows; ++row) {
#pragma GCC ivdep
    for (int i = first; i < shape.columns; ++i) {
      out[i] = combine<Total<T>>(Kind, out[i], values[(row * shape.columns) + i]);
    }
  }
}

template <class T, ReduceOp Kind>
ReduceLoop reduce_loop_of(bool over_columns) {
  return over_columns ? vectorised<reduce_each_row<T, Kind>, kCommon<T>>()
                      : vectorised<reduce_each_column<T, Kind>, kCommon<T>>();
}

template <class To, class From>
CopyLoop copy_loop(To /*to*/, From /*from*/) {
  return vectorised<copy_tile<To, From>, kCommon<To> && kCommon<From>>();
}

}  // namespace

CopyLoop load_loop(DType compute, DType from) {
  return visit_compute(compute, [&](auto value) {
    return visit_dtype(from, [&](auto stored) { return copy_loop(value, stored); });
  });
}

CopyLoop store_loop(DType compute, DType to) {
  return visit_compute(compute, [&](auto value) {
    return visit_dtype(to, [&](auto stored) { return copy_loop(stored, value); });
  });
}

ReduceLoop reduce_loop(DType compute, ReduceOp reduction, bool over_columns) {
  return visit_compute(compute, [&](auto zero) {
    using T = decltype(zero);
    if (reduction == ReduceOp::sum) {
      return reduce_loop_of<T, ReduceOp::sum>(over_columns);
    }
    return reduction == ReduceOp::max ? reduce_loop_of<T, ReduceOp::max>(over_columns)
                                      : reduce_loop_of<T, ReduceOp::min>(over_columns);
  });
}

}  // namespace koila::cpu
