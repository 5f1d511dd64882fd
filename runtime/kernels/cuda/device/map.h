#pragma once

// All of a map's kernel but its step, which is generated. A block is a rectangle of kept by reduced
// packs, and folds its totals in shared memory in a fixed order. So no result depends on timing.

#include "runtime/kernels/cuda/map_arguments.h"
#include "runtime/kernels/element.h"
#include "runtime/kernels/map_pass.h"

namespace koila::gpu {

/// Through these two, the compiler folds the switch over opcodes once for each opcode, and not for
/// each use. That nearly halves its time.
template <int Code, class T>
KOILA_SHARED T apply(T a, T b = 0, T c = 0) {
  return compute(Opcode{Code}, a, b, c);
}

template <ReduceOp Kind, class T>
KOILA_SHARED T merge(T a, T b) {
  return combine(Kind, a, b);
}

template <class Stored, int Lanes>
struct alignas(sizeof(Stored) * Lanes) Pack {
  Stored lanes[Lanes];
};

/// One operand's elements in a pack.
template <class Stored, Access How, int Lanes>
struct Operand {
  template <class Cursor>
  KOILA_SHARED void load(const Cursor& at, bool neighbours) {
    const Stored* first = at.template address<Stored>(number);
    if (How == Access::dense && neighbours) {
      pack = *reinterpret_cast<const Pack<Stored, Lanes>*>(first);
      return;
    }
#pragma unroll
    for (int i = 0; i < Lanes; ++i) {
      // Lanes beyond the end repeat the first, so they cannot raise a fault of their own.
      const bool own = How != Access::broadcast && (neighbours || at.has(i));
      pack.lanes[i] = first[own ? at.lane_offset(number, i) : 0];
    }
  }

  template <class Cursor>
  KOILA_SHARED void store(const Cursor& at, bool neighbours) const {
    Stored* first = at.template address<Stored>(number);
    if (How == Access::dense && neighbours) {
      *reinterpret_cast<Pack<Stored, Lanes>*>(first) = pack;
      return;
    }
#pragma unroll
    for (int i = 0; i < Lanes; ++i) {
      if (neighbours || at.has(i)) first[at.lane_offset(number, i)] = pack.lanes[i];
    }
  }

  int number;
  Pack<Stored, Lanes> pack;
};

/// Where a pack lies in each operand. Index has 32 bits if all offsets and counts are below 2^31.
template <class Index, int Operands, int Constants>
struct Cursor {
  KOILA_SHARED void move(const Walk<Operands>& walk, Index number, bool has_innermost) {
    if (has_innermost) position = number;
#pragma unroll 1
    for (int axis = walk.first; axis < static_cast<int>(walk.last); ++axis) {
      const Divisor& by = arguments.axes[axis].divisor;
      const auto high = static_cast<Index>(
          (std::uint64_t{number} * static_cast<std::uint32_t>(by.multiplier)) >> 32U);
      const Index rest = sizeof(Index) == 4 ? (number + high) >> by.shift : number / by.size;
      const Index steps = number - (rest * static_cast<Index>(by.size));
      if (has_innermost && axis == static_cast<int>(walk.first)) position = steps;
      advance(arguments.axes[axis].strides, steps);
      number = rest;
    }
    advance(walk.strides, number);
  }

  KOILA_SHARED void advance(const std::uint64_t* strides, Index steps) {
#pragma unroll
    for (int i = 0; i < Operands; ++i) offsets[i] += steps * static_cast<Index>(strides[i]);
  }

  KOILA_SHARED bool has(int lane) const {
    return position + (lane * static_cast<Index>(arguments.geometry.spacing)) <
           static_cast<Index>(arguments.geometry.width);
  }
  KOILA_SHARED Index lane_offset(int operand, int lane) const {
    return lane * static_cast<Index>(arguments.lane_strides[operand]);
  }
  template <class Stored>
  KOILA_SHARED Stored* address(int operand) const {
    return static_cast<Stored*>(arguments.data[operand]) + offsets[operand];
  }
  template <class T>
  KOILA_SHARED T constant(int number) const {
    return float_math::same_bits<T>(arguments.constants[number]);
  }

  /// One branch holds all the loads, so that they are in flight together.
  template <class... Inputs>
  KOILA_SHARED void load(Inputs&... inputs) const {
    if (arguments.geometry.spacing == 0) {
      (inputs.load(*this, true), ...);
    } else {
      (inputs.load(*this, false), ...);
    }
  }
  template <class... Outputs>
  KOILA_SHARED void store(const Outputs&... outputs) const {
    if (arguments.geometry.spacing == 0) {
      (outputs.store(*this, true), ...);
    } else {
      (outputs.store(*this, false), ...);
    }
  }

  KOILA_SHARED void check_divisor(std::int64_t divisor) const {
    if (divisor == 0) *arguments.geometry.fault = {.kind = Fault::Kind::division};
  }

  const MapArguments<Operands, Constants>& arguments;
  Index offsets[Operands];
  Index position;  // along the innermost loop, in packs
};

/// One reduced output. A thread has its own part of each total in shared memory.
template <ReduceOp Kind, bool Into, class Stored, int Number>
struct Reduced {
  template <class T, int Lanes>
  KOILA_SHARED static void clear(T (&parts)[Lanes]) {
#pragma unroll
    for (int i = 0; i < Lanes; ++i) parts[i] = identity_of<T>(Kind);
  }

  template <class Wide, int KeptLanes, class T, int Lanes>
  KOILA_SHARED static void take_in(Wide (&totals)[KeptLanes][kThreads], T (&parts)[Lanes],
                                   bool begun) {
#pragma unroll
    for (int i = KeptLanes; i < Lanes; ++i) parts[0] = merge<Kind>(parts[0], parts[i]);
#pragma unroll
    for (int i = 0; i < KeptLanes; ++i) {
      Wide& total = totals[i][threadIdx.x];
      total = begun ? merge<Kind, Wide>(total, parts[i]) : parts[i];
    }
  }

  template <class Wide>
  KOILA_SHARED static void fold(Wide* total, unsigned distance) {
    *total = merge<Kind>(*total, total[distance]);
  }

  template <class Cursor, class Wide>
  KOILA_SHARED static void finish(const Cursor& at, int lane, Wide total) {
    Stored& output = at.template address<Stored>(Number)[at.lane_offset(Number, lane)];
    output = written(total, &output, at.arguments.geometry.divisor);
  }

  template <class Wide>
  KOILA_SHARED static Stored written(Wide total, const Stored* before, double divisor) {
    return convert_to<Stored>(
        finished({Kind, Into, Number, divisor}, total, Into ? convert_to<Wide>(*before) : total));
  }
};

/// `Across` says that the innermost loop is reduced, as in the sums of rows.
template <class Compute, class Index, int Lanes, int Operands, int Constants, bool Across>
struct Map {
  using T = Compute;
  using Arguments = MapArguments<Operands, Constants>;
  using At = Cursor<Index, Operands, Constants>;
  using Parts = T (*)[Lanes];

  template <class Kernel>
  KOILA_SHARED static void traverse(const Arguments& arguments) {
#pragma unroll 1
    for (Index pack = (blockIdx.x * blockDim.x) + threadIdx.x;
         pack < static_cast<Index>(arguments.kept.count); pack += gridDim.x * blockDim.x) {
      At at{arguments};
      at.move(arguments.kept, pack, true);
      Kernel::step(at, nullptr);
    }
  }

  template <class Kernel, class... Outputs>
  KOILA_SHARED static void reduce(const Arguments& arguments) {
    constexpr int kCount = sizeof...(Outputs);
    constexpr int kKeptLanes = Across ? 1 : Lanes;
    // Most GPUs are slow in float64, so a total takes in the sum of this many packs at a time.
    constexpr int kRun = 16;
    __shared__ Total<T> totals[kCount][kKeptLanes][kThreads];

    // Neighbouring threads take neighbouring packs of the innermost loop.
    const unsigned thread = threadIdx.x;
    const unsigned depth = arguments.geometry.depth;
    const unsigned breadth = blockDim.x / depth;
    const unsigned column = Across ? thread / depth : thread % breadth;
    const unsigned place = Across ? thread % depth : thread / breadth;
    const auto kept = static_cast<Index>(arguments.kept.count);
    const auto reduced = static_cast<Index>(arguments.reduced.count);

#pragma unroll 1
    for (Index first = blockIdx.x * breadth; first < kept; first += gridDim.x * breadth) {
      const bool active = first + column < kept;
      At start{arguments};
      start.move(arguments.kept, first + column, !Across);
      Index next = active ? (blockIdx.y * depth) + place : reduced;
      bool begun = false;
#pragma unroll 1
      do {
        T parts[kCount][Lanes];
        int r = 0;
        (Outputs::clear(parts[r++]), ...);
#pragma unroll 1
        for (int run = 0; run < kRun && next < reduced; ++run, next += gridDim.y * depth) {
          At at = start;
          at.move(arguments.reduced, next, Across);
          Kernel::step(at, parts);
        }
        r = 0;
        ((Outputs::take_in(totals[r], parts[r], begun), ++r), ...);
        begun = true;
      } while (next < reduced);

#pragma unroll 1
      for (unsigned half = depth / 2; half > 0; half /= 2) {
        __syncthreads();
#pragma unroll 1
        for (int lane = 0; place < half && lane < kKeptLanes; ++lane) {
          int r = 0;
          (Outputs::fold(&totals[r++][lane][thread], Across ? half : half * breadth), ...);
        }
      }
      __syncthreads();

#pragma unroll 1
      for (int lane = 0; active && place == 0 && lane < kKeptLanes && start.has(lane); ++lane) {
        int r = 0;
        if (gridDim.y == 1) {
          (Outputs::finish(start, lane, totals[r++][lane][thread]), ...);
          continue;
        }
        Total<T>* shares = start.template address<Total<T>>(Operands - 1);
        for (; r < kCount; ++r) {
          shares[(((r * gridDim.y) + blockIdx.y) * static_cast<Index>(arguments.geometry.totals)) +
                 start.lane_offset(Operands - 1, lane)] = totals[r][lane][thread];
        }
      }
    }
  }
};

}  // namespace koila::gpu
