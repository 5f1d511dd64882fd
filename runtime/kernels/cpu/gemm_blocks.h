#pragma once

// One thread's float32 matrix product, in vectors of `Width` floats. A block of b is packed into
// panels that stay in the second cache, and a few rows of a pass over them from the first.

#include <algorithm>
#include <cstdint>
#include <utility>

#include "runtime/cost/scratch_limits.h"
#include "runtime/kernels/backend.h"

namespace koila::cpu {

/// out = [out +] a b [+ bias]. `packed` has room for a block of b, and then for a band of a.
struct Gemm {
  Matrix out;
  Matrix a;
  Matrix b;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  const float* bias = nullptr;
  bool accumulate = false;
  std::int64_t block_depth = 0;
  std::int64_t block_width = 0;
  float* packed = nullptr;
  std::int64_t next_columns = 0;  // of b beyond n, which this thread is likely to take next
};

/// Runs it on this thread, with the best instruction set. No size may be 0.
void thread_multiply(const Gemm& gemm);

constexpr int kGemmRows = 6;

inline float* element(const Matrix& matrix, std::int64_t row, std::int64_t column) {
  return static_cast<float*>(matrix.data) +
         (matrix.transposed ? (column * matrix.leading) + row : (row * matrix.leading) + column);
}

/// kGemmRows by `Across` vectors of sums fill most of the registers.
template <int Width, int Across>
class GemmBlocks {
 public:
  static void run(const Gemm& gemm) {
    for (std::int64_t column = 0; column < gemm.n; column += gemm.block_width) {
      for (std::int64_t start = 0; start < gemm.k; start += gemm.block_depth) {
        run_block(gemm, block_at(gemm, start, column));
      }
    }
  }

  static bool is_thin(const Gemm& gemm) {
    return gemm.n <= Width || (reads_b_in_place(gemm) && std::min(gemm.m, gemm.n) <= kThin);
  }

  /// For products such as those of a low-rank adapter. It reads a where it is, and b too if it can.
  static void run_thin(const Gemm& gemm) {
    const bool in_place = reads_b_in_place(gemm);
    const std::int64_t depth =
        gemm.a.transposed ? std::min(gemm.block_depth, kStreams) : gemm.block_depth;
    for (std::int64_t start = 0; start < gemm.k; start += depth) {
      for (std::int64_t column = 0; column < gemm.n; column += Width) {
        const Block block{start, std::min(depth, gemm.k - start), column,
                          std::min<std::int64_t>(Width, gemm.n - column)};
        if (!in_place) {
          pack<Width>(gemm, block);
        }
        const Tile tile{.a = element(gemm.a, 0, start),
                        .row_stride = gemm.a.leading,
                        .depth_stride = gemm.a.leading,
                        .panel = in_place ? element(gemm.b, start, column) : gemm.packed,
                        .depth = block.depth,
                        .out = element(gemm.out, 0, column),
                        .leading = gemm.out.leading,
                        .columns = static_cast<int>(block.width),
                        .bias = gemm.bias != nullptr && start == 0 ? gemm.bias + column : nullptr,
                        .accumulate = gemm.accumulate || start > 0};
        const std::int64_t distance = in_place ? gemm.b.leading : Width;
        gemm.a.transposed ? multiply_thin<Width == 16 ? 16 : 8, true>(tile, distance, gemm.m)
                          : multiply_thin<8, false>(tile, distance, gemm.m);
      }
    }
  }

 private:
  using Vector [[gnu::vector_size(4 * Width), gnu::aligned(4), gnu::may_alias]] = float;
  static constexpr int kPanel = Width * Across;
  static constexpr int kLine = 16;
  /// With at most so many rows or columns, each element is used too few times to repay packing.
  static constexpr std::int64_t kThin = 16;
  /// The rows that a processor can fetch ahead side by side.
  static constexpr std::int64_t kStreams = 32;
  /// Before each so many steps of a sum, so many lines are asked for.
  static constexpr std::int64_t kBurst = 16;
  static constexpr int kBurstLines = 8;

  struct Block {
    std::int64_t start = 0;
    std::int64_t depth = 0;
    std::int64_t column = 0;
    std::int64_t width = 0;
  };

  /// Walks over the cache lines of some runs of memory.
  struct Prefetcher {
    const float* run = nullptr;
    std::int64_t length = 0;
    std::int64_t distance = 0;
    std::int64_t runs = 0;
    std::int64_t at = 0;

    void fetch(int lines) {
      for (; lines > 0 && runs > 0; --lines) {
        __builtin_prefetch(run + at, 0, 2);
        at += kLine;
        if (at >= length) {
          at = 0;
          run += distance;
          --runs;
        }
      }
    }
  };

  struct Tile {
    const float* a;
    std::int64_t row_stride;
    std::int64_t depth_stride;
    const float* panel;
    std::int64_t depth;
    float* out;
    std::int64_t leading;
    int columns;
    const float* bias;
    bool accumulate;
  };

  /// As in a weight's gradient, where both factors run along the sum from row to row.
  static bool reads_b_in_place(const Gemm& gemm) {
    return gemm.a.transposed && !gemm.b.transposed && gemm.n % Width == 0;
  }

  static Block block_at(const Gemm& gemm, std::int64_t start, std::int64_t column) {
    return {start, std::min(gemm.block_depth, gemm.k - start), column,
            std::min(gemm.block_width, gemm.n - column)};
  }

  static Prefetcher over(const Matrix& matrix, std::int64_t row, std::int64_t rows,
                         std::int64_t column, std::int64_t columns) {
    if (rows <= 0 || columns <= 0) {
      return {};
    }
    return {element(matrix, row, column), matrix.transposed ? rows : columns, matrix.leading,
            matrix.transposed ? columns : rows};
  }

  /// Each round interleaves the upper half of the rows with the lower.
  template <int Panel, int... Lane>
  static void transpose(float* to, const float* from, std::int64_t leading,
                        std::integer_sequence<int, Lane...> /*lanes*/) {
    Vector rows[Width];
    ((rows[Lane] = *reinterpret_cast<const Vector*>(from + (Lane * leading))), ...);
#pragma GCC unroll 4
    for (int done = 1; done < Width; done *= 2) {
      Vector mixed[Width];
#pragma GCC unroll 8
      for (int i = 0; i < Width / 2; ++i) {
        const Vector upper = rows[i];
        const Vector lower = rows[i + (Width / 2)];
        mixed[2 * i] = __builtin_shufflevector(upper, lower, ((Lane / 2) + (Lane % 2 * Width))...);
        mixed[(2 * i) + 1] =
            __builtin_shufflevector(upper, lower, (((Width + Lane) / 2) + (Lane % 2 * Width))...);
      }
      ((rows[Lane] = mixed[Lane]), ...);
    }
    ((*reinterpret_cast<Vector*>(to + (Lane * Panel)) = rows[Lane]), ...);
  }

  static void copy_floats(float* to, const float* from, std::int64_t count) {
#pragma GCC ivdep
    for (std::int64_t i = 0; i < count; ++i) {
      to[i] = from[i];
    }
  }

  /// Panels are [depth][Panel]. What they hold beyond the last column is 0, to a whole vector.
  template <int Panel>
  static void pack(const Gemm& gemm, const Block& block) {
    const auto place = [&](std::int64_t row, std::int64_t column) {
      return gemm.packed + (column / Panel * Panel * block.depth) + (row * Panel) +
             (column % Panel);
    };
    const auto source = [&](std::int64_t row, std::int64_t column) {
      return element(gemm.b, block.start + row, block.column + column);
    };
    const std::int64_t whole = block.width / Width * Width;
    std::int64_t row = 0;
    if (gemm.b.transposed) {
      row = block.depth / Width * Width;
      for (std::int64_t column = 0; column < whole; column += Width) {
        for (std::int64_t first = 0; first < row; first += Width) {
          transpose<Panel>(place(first, column), source(first, column), gemm.b.leading,
                           std::make_integer_sequence<int, Width>{});
        }
      }
    }
    for (; row < block.depth; ++row) {
      for (std::int64_t column = 0; column < whole; column += gemm.b.transposed ? 1 : Width) {
        if (gemm.b.transposed) {
          *place(row, column) = *source(row, column);
        } else {
          *reinterpret_cast<Vector*>(place(row, column)) =
              *reinterpret_cast<const Vector*>(source(row, column));
        }
      }
    }
    for (row = 0; whole < block.width && row < block.depth; ++row) {
      float* last = place(row, whole);
      *reinterpret_cast<Vector*>(last) = Vector{};
      for (std::int64_t column = whole; column < block.width; ++column) {
        last[column - whole] = *source(row, column);
      }
    }
  }

  template <int Rows, int Vectors>
  static void multiply(const Tile& tile, Prefetcher& ahead) {
    Vector sums[Rows][Vectors] = {};
    // With AVX2 there is no register to spare. So the inner loop is one step, which a compiler
    // cannot interleave with the next, and it reaches the rows from two pointers.
    constexpr int kHalf = (Rows + 1) / 2;
    const float* upper = tile.a;
    const float* lower = tile.a + (Rows > 1 ? kHalf * tile.row_stride : 0);
    const Vector* b = reinterpret_cast<const Vector*>(tile.panel);
    for (int row = 0; row < Rows; ++row) {
      const float* out = tile.out + (row * tile.leading);
      for (int i = 0; i < Vectors * Width; i += kLine) {
        __builtin_prefetch(out + i, 1, 2);
      }
    }
    for (std::int64_t left = tile.depth; left > 0; left -= kBurst) {
      ahead.fetch(kBurstLines);
      const Vector* end = b + (std::min(left, kBurst) * Across);
#pragma GCC unroll 1
      do {
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          const float factor = (row < kHalf ? upper : lower)[row % kHalf * tile.row_stride];
#pragma GCC unroll 4
          for (int i = 0; i < Vectors; ++i) {
            sums[row][i] += factor * b[i];
          }
        }
        upper += tile.depth_stride;
        lower += tile.depth_stride;
        b += Across;
      } while (b != end);
    }
    store(tile, sums);
  }

  template <int Rows, int Vectors>
  static void store(const Tile& tile, const Vector (&sums)[Rows][Vectors]) {
    // A ragged edge goes through a buffer, so that no vector reaches past the end of a row.
    const int ragged = tile.columns % Width;
    float edge[Rows][Width];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (int i = 0; i < Vectors; ++i) {
        Vector sum = sums[row][i];
        Vector* target = reinterpret_cast<Vector*>(tile.out + (row * tile.leading)) + i;
        if (i + 1 == Vectors && ragged != 0) {
          *reinterpret_cast<Vector*>(edge[row]) = sum;
          continue;
        }
        if (tile.bias != nullptr) {
          sum += reinterpret_cast<const Vector*>(tile.bias)[i];
        }
        if (tile.accumulate) {
          sum += *target;
        }
        *target = sum;
      }
    }
    for (int row = 0; ragged != 0 && row < Rows; ++row) {
      constexpr int kFirst = (Vectors - 1) * Width;
      float* target = tile.out + (row * tile.leading) + kFirst;
      for (int i = 0; i < ragged; ++i) {
        target[i] = edge[row][i] + (tile.bias != nullptr ? tile.bias[kFirst + i] : 0) +
                    (tile.accumulate ? target[i] : 0);
      }
    }
  }

  template <int Rows, int Vectors = Across>
  static void multiply_columns(const Tile& tile, Prefetcher& ahead) {
    if constexpr (Vectors > 1) {
      if (tile.columns <= (Vectors - 1) * Width) {
        multiply_columns<Rows, Vectors - 1>(tile, ahead);
        return;
      }
    }
    multiply<Rows, Vectors>(tile, ahead);
  }

  /// Returns how many of the rows it took.
  static int multiply_rows(const Gemm& gemm, const Block& block, Tile tile, std::int64_t rows,
                           Prefetcher& ahead) {
    const int taken =
        rows >= kGemmRows && rows != 8 ? kGemmRows : (rows >= 4 ? 4 : (rows >= 2 ? 2 : 1));
    for (std::int64_t done = 0; done < block.width; done += kPanel) {
      tile.columns = static_cast<int>(std::min<std::int64_t>(kPanel, block.width - done));
      tile.bias =
          gemm.bias != nullptr && block.start == 0 ? gemm.bias + block.column + done : nullptr;
      if (taken == kGemmRows) {
        multiply_columns<kGemmRows>(tile, ahead);
      } else if (taken == 4) {
        multiply_columns<4>(tile, ahead);
      } else {
        taken == 2 ? multiply_columns<2>(tile, ahead) : multiply_columns<1>(tile, ahead);
      }
      tile.panel += kPanel * block.depth;
      tile.out += kPanel;
    }
    return taken;
  }

  /// One vector of columns, and enough rows that no sum waits for itself. The panel's rows are
  /// `distance` apart. One of a's strides is 1, which a compiler must know to spare the registers.
  template <int Rows, bool Transposed>
  static void multiply_thin(Tile tile, std::int64_t distance, std::int64_t rows) {
    const std::int64_t row_stride = Transposed ? 1 : tile.row_stride;
    const std::int64_t depth_stride = Transposed ? tile.depth_stride : 1;
    for (; rows >= Rows; rows -= Rows) {
      Vector sums[Rows][1] = {};
      // Two pointers and a few multiples of one stride reach all the rows.
      constexpr int kHalf = (Rows + 1) / 2;
      const float* upper = tile.a;
      const float* lower = tile.a + (Rows > 1 ? kHalf * row_stride : 0);
      const float* b = tile.panel;
#pragma GCC unroll 1
      for (const float* end = b + (tile.depth * distance); b != end; b += distance) {
        if constexpr (Transposed) {
          __builtin_prefetch(upper + (2 * kLine), 0, 2);
          __builtin_prefetch(b + (2 * kLine), 0, 2);
        }
#pragma GCC unroll 16
        for (int row = 0; row < Rows; ++row) {
          sums[row][0] += (row < kHalf ? upper : lower)[row % kHalf * row_stride] *
                          *reinterpret_cast<const Vector*>(b);
        }
        upper += depth_stride;
        lower += depth_stride;
      }
      store(tile, sums);
      tile.a += Rows * row_stride;
      tile.out += Rows * tile.leading;
    }
    if constexpr (Rows > 1) {
      multiply_thin<Rows / 2, Transposed>(tile, distance, rows);
    }
  }

  static void run_block(const Gemm& gemm, const Block& block) {
    pack<kPanel>(gemm, block);
    Block next = block.start + block.depth < gemm.k
                     ? block_at(gemm, block.start + block.depth, block.column)
                     : block_at(gemm, 0, block.column + block.width);
    if (next.width == 0) next.width = gemm.next_columns;
    Prefetcher next_block = over(gemm.b, next.start, next.depth, next.column, next.width);
    float* band = gemm.packed + (gemm.block_depth * gemm.block_width);
    for (std::int64_t top = 0; top < gemm.m; top += kGemmBand) {
      const std::int64_t rows = std::min(kGemmBand, gemm.m - top);
      // Rows of a transposed a are far apart, and would fight for the same few places in the cache.
      for (std::int64_t i = 0; gemm.a.transposed && i < block.depth; ++i) {
        const float* from = element(gemm.a, top, block.start + i);
        rows == kGemmBand ? copy_floats(band + (i * kGemmBand), from, kGemmBand)
                          : copy_floats(band + (i * kGemmBand), from, rows);
      }
      // While the sums are made, what will be needed next comes from memory.
      Prefetcher next_band = over(gemm.a, top + rows, std::min(kGemmBand, gemm.m - top - rows),
                                  block.start, block.depth);
      const bool near_end = gemm.m - top <= 4 * kGemmBand;
      for (std::int64_t row = 0; row < rows;) {
        const Tile tile{
            .a = gemm.a.transposed ? band + row : element(gemm.a, top + row, block.start),
            .row_stride = gemm.a.transposed ? 1 : gemm.a.leading,
            .depth_stride = gemm.a.transposed ? kGemmBand : 1,
            .panel = gemm.packed,
            .depth = block.depth,
            .out = element(gemm.out, top + row, block.column),
            .leading = gemm.out.leading,
            .accumulate = gemm.accumulate || block.start > 0};
        row += multiply_rows(gemm, block, tile, rows - row,
                             next_band.runs == 0 && near_end ? next_block : next_band);
      }
    }
  }
};

}  // namespace koila::cpu
