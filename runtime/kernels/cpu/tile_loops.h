#pragma once

// The inner loops of map. A tile is a few rows, and a value is a dense tile of the compute type.

#include <cstdint>

#include "runtime/kernels/map_pass.h"

namespace koila::cpu {

struct TileShape {
  int rows = 1;
  int columns = 1;
};

struct TileStrides {
  std::int64_t row = 0;
  std::int64_t column = 0;
};

using ComputeLoop = void (*)(void* result, const void* a, const void* b, const void* c, int count);
/// Bit i of `uniform` says that operand i is a single number. Not all of them may be.
ComputeLoop compute_loop(DType compute, Opcode opcode, unsigned uniform);

using CopyLoop = void (*)(void* to, TileStrides to_strides, const void* from,
                          TileStrides from_strides, TileShape shape);
CopyLoop load_loop(DType compute, DType from);
CopyLoop store_loop(DType compute, DType to);

/// Folds a value into totals, of which there is one for each row, for each column, or for both.
using ReduceLoop = void (*)(void* totals, const void* value, TileShape shape);
ReduceLoop reduce_loop(DType compute, ReduceOp reduction, bool over_columns);

}  // namespace koila::cpu
