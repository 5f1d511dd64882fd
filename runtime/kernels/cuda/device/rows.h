#pragma once

// Softmax with a block to a row, and top-k with a warp to a row.

#include "runtime/kernels/cuda/map_arguments.h"
#include "runtime/kernels/ranking.h"
#include "runtime/kernels/row_work.h"

namespace koila::gpu {

constexpr unsigned kAllLanes = 0xffffffff;

/// Every thread of the block gets the result.
template <class T>
KOILA_SHARED T reduce_block(ReduceOp reduction, T value) {
  __shared__ T of_warp[kThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = combine(reduction, value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = of_warp[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) {
    value = combine(reduction, value, of_warp[warp]);
  }
  return value;
}

template <class T>
struct SoftmaxRows {
  using Arguments = Softmax;

  KOILA_SHARED static void run(const Softmax& work) {
    using W = Wide<T>;
    for (std::int64_t row = blockIdx.x; row < work.rows.count; row += gridDim.x) {
      const auto offsets = offsets_at(work.rows, row);
      const T* x = static_cast<const T*>(work.x) + offsets[0];
      T* out = static_cast<T*>(work.out) + offsets[1];
      W top = identity_of<W>(ReduceOp::max);
#pragma unroll 4
      for (std::int64_t i = threadIdx.x; i < work.length; i += blockDim.x) {
        top = combine(ReduceOp::max, top, convert_to<W>(x[i]));
      }
      top = reduce_block(ReduceOp::max, top);
      W sum = 0;
#pragma unroll 4
      for (std::int64_t i = threadIdx.x; i < work.length; i += blockDim.x) {
        sum += float_math::exp(convert_to<W>(x[i]) - top);
      }
      const W scale = W{1} / reduce_block(ReduceOp::sum, sum);
      const bool zero = work.zero_masked && top == identity_of<W>(ReduceOp::max);
      for (std::int64_t i = threadIdx.x; i < work.length; i += blockDim.x) {
        out[i] = convert_to<T>(zero ? W{0} : scale * float_math::exp(convert_to<W>(x[i]) - top));
      }
    }
  }
};

/// All lanes look for entries that may get in, and the first lane keeps the heap.
template <class T>
struct TopkRows {
  using Arguments = Topk;

  KOILA_SHARED static void run(const Topk& work) {
    const bool keeper = threadIdx.x == 0;
    for (std::int64_t row = blockIdx.x; row < work.rows.count; row += gridDim.x) {
      const auto offsets = offsets_at(work.rows, row);
      const T* x = static_cast<const T*>(work.x) + offsets[0];
      Ranking<T> ranking(static_cast<T*>(work.out) + offsets[1], work.indices + offsets[2], work.k,
                         work.largest);
      if (keeper) ranking.start(x);
      for (std::int64_t start = work.k; start < work.length; start += kWarp) {
        __syncwarp();
        const std::int64_t mine = start + threadIdx.x;
        unsigned hopeful = __ballot_sync(
            kAllLanes, mine < work.length && beats(x[mine], ranking.worst(), work.largest));
        __syncwarp();
        for (; keeper && hopeful != 0; hopeful &= hopeful - 1) {
          const std::int64_t at = start + __ffs(static_cast<int>(hopeful)) - 1;
          ranking.offer(x[at], at);
        }
      }
      if (keeper) ranking.sort();
    }
  }
};

}  // namespace koila::gpu
