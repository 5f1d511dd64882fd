#pragma once

// What the host tells a map's kernel. Every field is one word of 64 bits, in this order, so the
// host can write them for any number of operands.

#include <cstdint>

#include "runtime/kernels/fault.h"
#include "runtime/kernels/loops.h"

namespace koila::gpu {

/// The most threads in a block.
constexpr int kThreads = 256;
constexpr int kWarp = 32;

/// How an operand lies along the innermost loop.
enum class Access : std::uint8_t { dense, broadcast, strided };

/// A thread works on a pack: a few lanes along the innermost loop. Where sizes and addresses allow
/// one wide access, the lanes are neighbours. Elsewhere they lie `spacing` apart, so that
/// neighbouring threads still touch neighbouring elements.
struct MapGeometry {
  std::uint64_t width = 0;    // of the innermost loop, in elements
  std::uint64_t spacing = 0;  // 0 for neighbours
  std::uint64_t depth = 1;    // threads of a block that share each total; a power of two
  std::uint64_t totals = 0;   // of each reduction
  double divisor = 1;
  Fault* fault = nullptr;
};

/// n / size is (n + (n * multiplier >> 32)) >> shift, for n below 2^31.
struct Divisor {
  std::uint64_t size = 1;
  std::uint64_t multiplier = 0;
  std::uint64_t shift = 0;
};

template <int Operands>
struct Axis {
  Divisor divisor;
  std::uint64_t strides[Operands];
};

/// Nested loops over packs: the axes [first, last), inside a loop that needs no division.
template <int Operands>
struct Walk {
  std::uint64_t count;
  std::uint64_t first;
  std::uint64_t last;
  std::uint64_t strides[Operands];
};

/// The last operand is where blocks that share a total leave their parts of it.
template <int Operands, int Constants>
struct MapArguments {
  MapGeometry geometry;
  void* data[Operands];
  std::uint64_t lane_strides[Operands];
  std::uint64_t constants[Constants + 1];  // bits of the type computed in; an array cannot be empty
  Walk<Operands> kept;
  Walk<Operands> reduced;
  Axis<Operands> axes[kMaxLoops - 1];
};

}  // namespace koila::gpu
