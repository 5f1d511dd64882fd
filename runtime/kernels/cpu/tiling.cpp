#include "runtime/kernels/cpu/tiling.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "runtime/cost/scratch_limits.h"
#include "runtime/kernels/cpu/pieces.h"

namespace koila::cpu {
namespace {

constexpr std::int64_t kLine = 16;  // floats in a cache line, and in the widest vector

/// A loop along which some operand is dense, though it is not along the first.
std::optional<std::size_t> transposed_loop(const MapPass& pass, const Loops& loops) {
  for (const MapStep& step : pass.steps) {
    if (step.kind != MapStep::Kind::load && step.kind != MapStep::Kind::store) {
      continue;
    }
    for (std::size_t at = 1; loops[0].strides[step.index] > 1 && at < loops.size(); ++at) {
      if (loops[at].strides[step.index] == 1) {
        return at;
      }
    }
  }
  return std::nullopt;
}

/// Moves the loop that will be a tile's rows into second place, and returns the widest tile.
std::int64_t choose_rows(const MapPass& pass, Loops& loops) {
  auto rows = loops.begin() + 1;
  std::int64_t widest = kMapTile;
  if (const auto transposed = transposed_loop(pass, loops)) {
    rows = loops.begin() + *transposed;
    widest = kMapTile / std::min(rows->size, kLine);
  } else if (loops[0].size * rows->size < 4 * kLine) {
    rows = std::ranges::max_element(rows, loops.end(), {}, &Loop::size);
  }
  std::rotate(loops.begin() + 1, rows, rows + 1);
  // Very short rows cost more in loop overhead than strided access does.
  if (loops[0].size <= 4 && loops[1].size >= 4 * kLine) {
    std::swap(loops[0], loops[1]);
    widest = kMapTile / loops[1].size;
  }
  return widest / kLine * kLine;
}

}  // namespace

Tiling tiling_of(const MapPass& pass) {
  Loops loops = pass.loops;
  loops.resize(std::max<std::size_t>(loops.size(), 2));
  const std::int64_t widest = choose_rows(pass, loops);
  Tiling tiling{.columns = loops[0],
                .rows = loops[1],
                .reduces_columns = is_reduced(pass, loops[0]),
                .reduces_rows = is_reduced(pass, loops[1])};
  const std::int64_t even = piece_size(loops[0].size, pieces(loops[0].size, widest), kLine);
  const std::int64_t columns = std::min(loops[0].size, even);
  const std::int64_t rows = std::min(loops[1].size, kMapTile / columns);
  tiling.shape = {.rows = static_cast<int>(rows), .columns = static_cast<int>(columns)};

  const std::array<std::int64_t, 3> spans{columns, rows, 1};
  for (const bool reduced : {true, false}) {
    for (std::size_t at = 0; at < loops.size(); ++at) {
      if (is_reduced(pass, loops[at]) != reduced) {
        continue;
      }
      if (at < 2) {
        (at == 0 ? tiling.column_loop : tiling.row_loop) = tiling.loops.size();
      }
      const std::int64_t span = spans[std::min<std::size_t>(at, 2)];
      Loop& loop = tiling.loops.emplace_back(loops[at]);
      loop.size = pieces(loop.size, span);
      for (std::size_t i = 0; i < pass.operands.size(); ++i) {
        loop.strides[i] *= span * element_bytes(pass.operands[i].dtype);
      }
      tiling.count *= loop.size;
      tiling.group *= reduced ? loop.size : 1;
    }
  }
  return tiling;
}

TileCursor::TileCursor(const MapPass& pass, const Tiling& tiling, std::int64_t tile)
    : tiling_(tiling), operands_(pass.operands.size()) {
  for (std::size_t i = 0; i < operands_; ++i) {
    addresses_[i] = static_cast<std::byte*>(pass.operands[i].data);
  }
  for (std::size_t at = 0; tile > 0; ++at) {
    move(at, tile % tiling.loops[at].size);
    tile /= tiling.loops[at].size;
  }
}

}  // namespace koila::cpu
