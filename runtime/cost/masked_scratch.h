#pragma once

#include "runtime/cost/scratch.h"
#include "runtime/plan/machine.h"

namespace koila {

/// How many of its rows a masked product gathers at a time. A GPU needs larger products.
inline Size gathered_rows(const Size& rows, const Size& on_gpu) {
  return (on_gpu * floor_div(rows, 4)) + ((1 - on_gpu) * min(floor_div(rows, 8), 256));
}

/// The bound for koila::masked_matmul, whose arguments are those of `matmul_scratch`.
inline Size masked_matmul_scratch(DType dtype, const Shape& out, const Size& k, bool summed) {
  constexpr std::int64_t kRounding = 3 * 512;  // of two panels and the rows' positions
  const Size& rows = summed ? k : out.at(0);
  const Size row = ((summed ? out[0] : k) * element_bytes(dtype)) +
                   (out.at(1) * element_bytes(summed ? dtype : accumulator_type(dtype)));
  return matmul_scratch(dtype, out, k) + (gathered_rows(rows, cuda_symbol()) * row) + (rows * 8) +
         kRounding;
}

}  // namespace koila
