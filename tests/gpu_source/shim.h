#pragma once

// What CUDA builds into its language, for a host compiler. It goes before a GPU program. One thread
// runs at a time, until it ends or meets a barrier.

#include <math.h>
#include <string.h>

#include "launch_state.h"

extern "C" {
__attribute__((visibility("default"))) koila::testing::LaunchState koila_launch_state;
}

#define threadIdx koila_launch_state.thread
#define blockIdx koila_launch_state.block
#define blockDim koila_launch_state.threads
#define gridDim koila_launch_state.blocks
#define __device__
#define __forceinline__ inline
#define __global__ __attribute__((visibility("default")))
#define __launch_bounds__(threads)
#define __shared__ static
#define KOILA_BY_VALUE(Type) const Type&

inline void __syncthreads() { koila_launch_state.barrier(); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }

template <class T>
void atomicAdd(T* target, T value) {
  *target += value;
}

inline unsigned short atomicCAS(unsigned short* target, unsigned short expected,
                                unsigned short value) {
  const unsigned short seen = *target;
  if (seen == expected) *target = value;
  return seen;
}

// Koila's kernels call a warp's functions from all of a block's threads.

inline void __syncwarp() { __syncthreads(); }

template <class T>
T __shfl_xor_sync(unsigned /*lanes*/, T value, int distance) {
  static T values[1024];
  values[threadIdx.x] = value;
  __syncthreads();
  value = values[threadIdx.x ^ distance];
  __syncthreads();
  return value;
}

inline unsigned __ballot_sync(unsigned /*lanes*/, bool vote) {
  static unsigned votes[32];
  unsigned& of_warp = votes[threadIdx.x / 32];
  const unsigned mine = 1U << (threadIdx.x % 32);
  of_warp = vote ? of_warp | mine : of_warp & ~mine;
  __syncthreads();
  const unsigned result = of_warp;
  __syncthreads();
  return result;
}
