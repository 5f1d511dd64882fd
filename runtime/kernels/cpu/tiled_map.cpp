// Shares a pass's tiles out evenly among threads. A group of tiles that two threads share is merged
// afterwards, in order, so a result depends on the number of threads and on nothing else.

#include <algorithm>
#include <array>

#include "runtime/kernels/cpu/forms.h"
#include "runtime/kernels/cpu/host.h"
#include "runtime/kernels/cpu/tile_program.h"

namespace koila::cpu {
namespace {

/// T is the type of the totals.
template <class T>
class TiledPass {
 public:
  explicit TiledPass(const MapPass& pass)
      : pass_(pass),
        tiling_(tiling_of(pass)),
        program_(tile_program_of(pass, tiling_)),
        width_(area(kept(tiling_.shape))),
        size_(width_ * std::ssize(pass.reductions)) {}

  void run() {
    std::int64_t elements = 1;
    for (const Loop& loop : pass_.loops) {
      elements *= loop.size;
    }
    const auto shares = static_cast<int>(std::clamp<std::int64_t>(
        elements / kMapTile, 1, threads_for(elements * std::ssize(program_))));
    const bool meets = shares > 1 && tiling_.group > 1;
    const Scratch scratch = allocate(meets ? 2 * shares * size_ * sizeof(T) : 0);
    partials_ = static_cast<T*>(scratch.get());
    partial_groups_.assign(meets ? 2 * shares : 0, -1);
    share_out(tiling_.count, shares, [&](int share, std::int64_t begin, std::int64_t end) {
      run_share(share, begin, end);
    });
    merge_partials();
  }

 private:
  static int area(TileShape shape) { return shape.rows * shape.columns; }

  [[nodiscard]] TileShape kept(TileShape shape) const {
    return {.rows = tiling_.reduces_rows ? 1 : shape.rows,
            .columns = tiling_.reduces_columns ? 1 : shape.columns};
  }

  void run_share(int share, std::int64_t begin, std::int64_t end) {
    TileRunner runner(pass_, tiling_, program_);
    TileCursor cursor(pass_, tiling_, begin);
    alignas(64) std::array<T, kMaxMapOutputs * kMapTile> totals;  // NOLINT(*-member-init)
    std::int64_t tile = begin;
    for (std::int64_t group = begin / tiling_.group; tile < end; ++group, cursor.next()) {
      const std::int64_t first = tile;
      const std::int64_t last = std::min(end, (group + 1) * tiling_.group);
      for (std::size_t i = 0; i < pass_.reductions.size(); ++i) {
        std::fill_n(&totals[i * width_], width_, identity_of<T>(pass_.reductions[i].reduction));
      }
      for (runner.run(cursor, totals.data(), width_); ++tile < last;) {
        cursor.next();
        runner.run(cursor, totals.data(), width_);
      }
      if (last - first == tiling_.group) {
        write(cursor, totals.data());
      } else {
        const int partial = (2 * share) + (first == begin ? 0 : 1);
        partial_groups_[partial] = group;
        std::copy_n(totals.data(), size_, partials_ + (partial * size_));
      }
    }
  }

  void merge_partials() {
    for (std::size_t first = 0; first < partial_groups_.size(); ++first) {
      const std::int64_t group = partial_groups_[first];
      if (group < 0) {
        continue;
      }
      T* totals = partials_ + (first * size_);
      for (std::size_t other = first + 1; other < partial_groups_.size(); ++other) {
        if (partial_groups_[other] == group) {
          partial_groups_[other] = -1;
          merge(totals, partials_ + (other * size_));
        }
      }
      write(TileCursor(pass_, tiling_, group * tiling_.group), totals);
    }
  }

  void merge(T* totals, const T* more) const {
    for (const MapReduction& reduction : pass_.reductions) {
      for (std::int64_t i = 0; i < width_; ++i) {
        totals[i] = combine(reduction.reduction, totals[i], more[i]);
      }
      totals += width_;
      more += width_;
    }
  }

  void write(const TileCursor& cursor, T* totals) const {
    constexpr DType kTotal = std::is_integral_v<T> ? DType::i64 : DType::f64;
    for (const MapReduction& reduction : pass_.reductions) {
      const TileShape shape = kept(cursor.shape());
      const TileStrides dense{.row = shape.columns, .column = 1};
      const TileStrides strides{.row = tiling_.rows.strides[reduction.operand],
                                .column = tiling_.columns.strides[reduction.operand]};
      const DType dtype = pass_.operands[reduction.operand].dtype;
      std::byte* output = cursor.address(reduction.operand);
      std::array<T, kMapTile> before;  // NOLINT(*-member-init)
      if (reduction.into) {
        load_loop(kTotal, dtype)(before.data(), dense, output, strides, shape);
      }
      for (int i = 0; i < area(shape); ++i) {
        totals[i] = finished(reduction, totals[i], reduction.into ? before[i] : T{});
      }
      store_loop(kTotal, dtype)(output, strides, totals, dense, shape);
      totals += width_;
    }
  }

  const MapPass& pass_;
  Tiling tiling_;
  TileProgram program_;
  std::int64_t width_;  // totals of one reduction
  std::int64_t size_;   // totals of them all
  T* partials_ = nullptr;
  DimVector partial_groups_;
};

}  // namespace

void map(const MapPass& pass) {
  if (pass.compute == DType::i64) {
    TiledPass<std::int64_t>(pass).run();
  } else {
    TiledPass<double>(pass).run();
  }
}

}  // namespace koila::cpu
