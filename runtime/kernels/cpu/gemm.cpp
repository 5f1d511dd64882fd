// Float32 matrix products. oneDNN's are made for each shape, at a cost of a millisecond and some
// 350 KiB outside the budget, and shapes here change with every batch and chunk. MKL's are no
// faster, and keep buffers outside the budget too.

#include <limits>

#include "runtime/kernels/cpu/forms.h"
#include "runtime/kernels/cpu/gemm_blocks.h"
#include "runtime/kernels/cpu/host.h"
#include "runtime/kernels/cpu/pieces.h"
#include "runtime/kernels/cpu/vectorised.h"

namespace koila::cpu {
namespace {

constexpr std::int64_t kColumnUnit = 16;

/// The part of one output matrix that a thread takes.
struct Part {
  std::int64_t rows = 0;
  std::int64_t columns = 0;
};

Part best_part(const Product& product, int threads) {
  // In multiplications, for each element of a or b that a thread has to fetch and pack.
  const std::int64_t row_cost = product.a.transposed ? 16 : 8;
  constexpr std::int64_t kColumnCost = 16;
  Part best;
  std::int64_t least = std::numeric_limits<std::int64_t>::max();
  for (int across = 1; across <= threads; ++across) {
    const Part part{piece_size(product.m, threads / across, 2),
                    piece_size(product.n, across, kColumnUnit)};
    const std::int64_t cost = (part.rows + kColumnCost) * (part.columns + row_cost);
    if (cost < least) {
      least = cost;
      best = part;
    }
  }
  return best;
}

Matrix moved(Matrix matrix, std::int64_t offset, std::int64_t row, std::int64_t column) {
  matrix.data = element(matrix, row, column) + offset;
  return matrix;
}

}  // namespace

void thread_multiply(const Gemm& gemm) {
#ifdef __x86_64__
  // A thin product is a function of its own, in which its loops get all the registers.
  if (instruction_set() == InstructionSet::avx512) {
    using Blocks = GemmBlocks<16, 4>;
    return Blocks::is_thin(gemm) ? Copies<Blocks::run_thin>::avx512(gemm)
                                 : Copies<Blocks::run>::avx512(gemm);
  }
  if (instruction_set() == InstructionSet::avx2) {
    using Blocks = GemmBlocks<8, 2>;
    return Blocks::is_thin(gemm) ? Copies<Blocks::run_thin>::avx2(gemm)
                                 : Copies<Blocks::run>::avx2(gemm);
  }
#endif
  GemmBlocks<4, 2>::run(gemm);
}

bool float_multiply(const Product& product) {
  if (product.a.dtype != DType::f32 || instruction_set() == InstructionSet::baseline) {
    return false;
  }
  const int threads = product_threads(product);
  const Part part = best_part(product, batch_shares(product) > 1 ? 1 : threads);
  const std::int64_t down = pieces(product.m, part.rows);
  const std::int64_t across = pieces(product.n, part.columns);
  const std::int64_t depth =
      std::min(product.k, piece_size(product.k, pieces(product.k, kGemmDepth), kColumnUnit));
  const std::int64_t widest = kGemmBlock / depth / kGemmPanel * kGemmPanel;
  const std::int64_t width = piece_size(part.columns, pieces(part.columns, widest), kGemmPanel);
  const std::int64_t room = depth * (width + kGemmBand);  // as scratch.h plans it
  const Scratch scratch = allocate(4 * room * threads);
  // A task is one block of a part's columns. Its sums are the same whichever thread makes them.
  const std::int64_t blocks = pieces(part.columns, width);
  take_tasks(product.batch.count * down * across * blocks, threads,
             [&](int thread, std::int64_t task) {
               const std::int64_t place = task / blocks;
               const auto offsets = offsets_at(product.batch, place / (down * across));
               const std::int64_t row = place / across % down * part.rows;
               const std::int64_t first = place % across * part.columns;
               const std::int64_t column = first + (task % blocks * width);
               const std::int64_t left = std::min(first + part.columns, product.n) - column;
               if (left <= 0) return;
               thread_multiply({.out = moved(product.out, offsets[0], row, column),
                                .a = moved(product.a, offsets[1], row, 0),
                                .b = moved(product.b, offsets[2], 0, column),
                                .m = std::min(part.rows, product.m - row),
                                .n = std::min(width, left),
                                .k = product.k,
                                .bias = product.bias
                                            ? static_cast<const float*>(product.bias->data) + column
                                            : nullptr,
                                .accumulate = product.accumulate,
                                .block_depth = depth,
                                .block_width = width,
                                .packed = static_cast<float*>(scratch.get()) + (thread * room),
                                .next_columns = std::clamp<std::int64_t>(left - width, 0, width)});
             });
  return true;
}

}  // namespace koila::cpu
