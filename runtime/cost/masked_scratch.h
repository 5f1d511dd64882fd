#pragma once

#include "runtime/cost/scratch.h"

namespace koila {

/// A masked product gathers scattered rows in parts: one in so many of all its rows,
constexpr std::int64_t kGatheredParts = 8;
/// and no more than these.
constexpr std::int64_t kGatheredRows = 256;

/// The bound for koila::masked_matmul, whose arguments are those of `matmul_scratch`.
inline Size masked_matmul_scratch(DType dtype, const Shape& out, const Size& k, bool summed) {
  constexpr std::int64_t kRounding = 3 * 512;  // of two panels and the rows' positions
  const Size& rows = summed ? k : out.at(0);
  const Size row = (summed ? out[0] : k) * element_bytes(dtype) +
                   out.at(1) * element_bytes(summed ? dtype : accumulator_type(dtype));
  return matmul_scratch(dtype, out, k) + min(floor_div(rows, kGatheredParts), kGatheredRows) * row +
         rows * 8 + kRounding;
}

}  // namespace koila
