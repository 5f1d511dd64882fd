#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "runtime/cost/scratch_limits.h"
#include "runtime/kernels/cpu/tile_loops.h"
#include "runtime/kernels/cpu/tiling.h"

namespace koila::cpu {

/// A step of a pass, with all that can be decided before the first tile.
struct TileStep {
  enum class Action : std::uint8_t {
    nothing,
    point,  // the value is the operand's own memory
    load,
    refresh,  // a load that many tiles share, and that keeps a slot to itself
    compute,
    store,
    reduce,
  };
  Action action = Action::nothing;
  bool uniform = false;  // the value is one number for the whole tile
  bool direct = false;   // the value is made in the memory of `operand`, which is its output
  bool divides = false;  // an integer division, whose divisor must be checked
  std::array<std::uint8_t, 3> sources{};
  std::uint8_t operand = 0;
  std::uint8_t slot = 0;
  TileStrides strides;
  ComputeLoop compute = nullptr;
  CopyLoop copy = nullptr;
  ReduceLoop reduce = nullptr;
};

using TileProgram = c10::SmallVector<TileStep, kMaxMapSteps>;

TileProgram tile_program_of(const MapPass& pass, const Tiling& tiling);

/// One thread's values. They are few and small, so they stay in the first cache.
class TileRunner {
 public:
  TileRunner(const MapPass& pass, const Tiling& tiling, const TileProgram& program);

  /// `totals` has `width` 8-byte totals for each reduction.
  void run(const TileCursor& cursor, void* totals, std::int64_t width);

 private:
  void* slot(int index) { return &slots_[index * slot_bytes_]; }
  void load(const TileStep& step, void* to, const void* from, TileShape shape) const;
  void reduce(const TileStep& step, void* totals, TileShape shape);
  void check_divisor(const TileStep& step, int count) const;

  static constexpr int kSlots = kMaxMapRegisters + kMaxMapInputs + 2;

  const Tiling& tiling_;
  const TileProgram& program_;
  std::int64_t slot_bytes_;
  std::array<const void*, kMaxMapSteps> values_{};
  std::array<const void*, kMaxMapSteps> loaded_from_{};
  TileShape loaded_shape_;
  std::array<std::int64_t, kMaxMapSteps> constants_{};  // room for one of any compute type
  alignas(64) std::array<std::byte, kSlots * kMapTile * 8> slots_;
};

}  // namespace koila::cpu
