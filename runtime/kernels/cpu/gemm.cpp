// Float32 matrix products. oneDNN's are made for each shape, at a cost of a millisecond and some
// 350 KiB outside the budget, and shapes here change with every batch and chunk.

#include <limits>

#include "runtime/kernels/cpu/forms.h"
#include "runtime/kernels/cpu/gemm_blocks.h"
#include "runtime/kernels/cpu/host.h"
#include "runtime/kernels/cpu/vectorised.h"

namespace koila::cpu {
namespace {

constexpr std::int64_t kColumnUnit = 16;

std::int64_t pieces(std::int64_t size, std::int64_t piece) { return (size + piece - 1) / piece; }

/// The size of each of `count` even pieces, as a multiple of `unit`.
std::int64_t piece_size(std::int64_t size, std::int64_t count, std::int64_t unit) {
  return pieces(pieces(size, count), unit) * unit;
}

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
  if (instruction_set() == InstructionSet::avx512) {
    return Copies<GemmBlocks<16, 4>::run>::avx512(gemm);
  }
  if (instruction_set() == InstructionSet::avx2) {
    return Copies<GemmBlocks<8, 2>::run>::avx2(gemm);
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
  share_out(product.batch.count * down * across, threads,
            [&](int share, std::int64_t begin, std::int64_t end) {
              for (std::int64_t task = begin; task < end; ++task) {
                const auto offsets = offsets_at(product.batch, task / (down * across));
                const std::int64_t row = task / across % down * part.rows;
                const std::int64_t column = task % across * part.columns;
                thread_multiply(
                    {.out = moved(product.out, offsets[0], row, column),
                     .a = moved(product.a, offsets[1], row, 0),
                     .b = moved(product.b, offsets[2], 0, column),
                     .m = std::min(part.rows, product.m - row),
                     .n = std::min(part.columns, product.n - column),
                     .k = product.k,
                     .bias = product.bias ? static_cast<const float*>(product.bias->data) + column
                                          : nullptr,
                     .accumulate = product.accumulate,
                     .block_depth = depth,
                     .block_width = width,
                     .packed = static_cast<float*>(scratch.get()) + (share * room)});
              }
            });
  return true;
}

}  // namespace koila::cpu
