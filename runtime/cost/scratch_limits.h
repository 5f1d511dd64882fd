#pragma once

// The numbers that scratch.h's bounds and the kernels both go by.

#include <cstdint>

namespace koila {

/// The most elements that a thread of map holds of one value, and so of one reduction's totals.
constexpr std::int64_t kMapTile = 512;
/// The most partial totals that map holds for one output on a GPU.
constexpr std::int64_t kCudaPartials = std::int64_t{1} << 18U;
/// A GPU thread of map reduces at least this many elements before it hands on a partial total.
constexpr std::int64_t kCudaElementsPerPartial = 32;

/// A float32 product on the CPU packs, for each thread, a block of b and a band of a's rows.
constexpr std::int64_t kGemmDepth = 384;
constexpr std::int64_t kGemmPanel = 64;  // a block's width is a multiple of this
constexpr std::int64_t kGemmBlock = kGemmDepth * 4 * kGemmPanel;
constexpr std::int64_t kGemmBand = 48;
/// A product takes another thread for each so many multiplications.
constexpr std::int64_t kProductGrain = std::int64_t{1} << 18U;

/// The edge of the blocks in which 16-bit matrices are widened, where the CPU has no 16-bit form.
constexpr std::int64_t kWidenedBlock = 256;

/// A convolution with no faster form makes patches up to these bytes, but no fewer than
/// kMinPatches.
constexpr std::int64_t kCpuPatchBytes = std::int64_t{256} << 10U;
constexpr std::int64_t kMinPatches = 64;
/// A GPU convolves as many samples at a time as have these bytes of input and output, or one.
constexpr std::int64_t kCudaSlabBytes = std::int64_t{64} << 20U;

}  // namespace koila
