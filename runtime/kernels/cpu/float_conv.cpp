// Float32 convolutions, as implicit matrix products. A thread gathers a block of patches that stays
// in its cache, and multiplies it by the weight, which is repacked with its channels last.

#include <algorithm>

#include "runtime/cost/scratch.h"
#include "runtime/kernels/cpu/forms.h"
#include "runtime/kernels/cpu/gemm_blocks.h"
#include "runtime/kernels/cpu/host.h"
#include "runtime/kernels/cpu/pieces.h"
#include "runtime/kernels/cpu/stencil_loops.h"

namespace koila::cpu {
namespace {

using Index = std::int64_t;

// With these, a thread's room is under the megabyte that scratch.cpp allows it.
constexpr Index kTileRows = 192;
constexpr Index kTileColumns = 256;
constexpr Index kVector = 16;

class FloatConvolution {
 public:
  explicit FloatConvolution(const Convolution& conv)
      : conv_(conv),
        inputs_(conv.weight.sizes[1]),
        outputs_(conv.weight.sizes[0] / conv.groups),
        weights_(element_count(conv.weight.sizes)),
        is_depthwise_(inputs_ == 1 && outputs_ == 1 && conv.groups > 1),
        threads_(threads_for(conv.window.batch * conv.window.out * weights_ / kVector)),
        allowed_(allowance_for(conv) / 4) {}

  bool run() {
    if (conv_.part == ConvPart::weight_grad) return weight_grad();
    const bool is_forward = conv_.part == ConvPart::forward;
    const Index columns = std::min(is_forward ? outputs_ : inputs_, kTileColumns);
    const Index depth = std::min(conv_.window.taps * (is_forward ? inputs_ : outputs_), kGemmDepth);
    const Index rows =
        std::min(conv_.window.batch * (is_forward ? conv_.window.out : conv_.window.in), kTileRows);
    if (!reserve(1, rows, depth, round_up(columns, kGemmPanel), depth, rows * columns))
      return false;
    if (is_forward) {
      apply(forward_stencil(conv_.window), conv_.x, conv_.y);
    } else {
      for (const Stencil& phase : backward_stencils(conv_.window)) apply(phase, conv_.y, conv_.x);
    }
    return true;
  }

 private:
  struct Room {
    float* patches;
    float* packed;
    float* sums;
  };

  static float* floats(const Array& array) { return static_cast<float*>(array.data); }

  /// For copies of the weight, and for each thread its patches, its product's room and its sums.
  bool reserve(Index copies, Index rows, Index patch, Index width, Index depth, Index sums) {
    leading_ = round_up(patch, kVector) + kVector;  // so that rows do not share places in the cache
    patch_room_ = rows * leading_;
    gemm_room_ = round_up(depth, kVector) * (width + kGemmBand);
    room_ = is_depthwise_ ? 0 : patch_room_ + gemm_room_ + round_up(sums, kVector);
    const Index total = (threads_ * room_) + round_up(copies * weights_, kVector);
    if (total > allowed_) return false;
    scratch_ = allocate(4 * total);
    packed_ = static_cast<float*>(scratch_.get()) + (threads_ * room_);
    return true;
  }

  [[nodiscard]] Room room_of(int thread) const {
    float* patches = static_cast<float*>(scratch_.get()) + (thread * room_);
    return {patches, patches + patch_room_, patches + patch_room_ + gemm_room_};
  }

  /// Calls visit(packed, plain) for each weight that the stencil uses. Packed, a group's are
  /// [output][tap][input], or for the input's gradient [tap][output][input].
  template <class Visitor>
  void for_each_weight(const Stencil& stencil, const Visitor& visit) const {
    const std::vector<Index> positions = stencil.kernel_positions();
    const Index taps = stencil.taps();
    const Index kernel = conv_.window.taps;
    const Index inputs = inputs_;
    const bool is_tap_first = conv_.part == ConvPart::input_grad;
    share_out(conv_.weight.sizes[0], threads_for(weights_), [&](int, Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        const Index output = row % outputs_;
        const Index group_start = (row - output) * taps;
        for (Index tap = 0; tap < taps; ++tap) {
          const Index place = is_tap_first ? (tap * outputs_) + output : (output * taps) + tap;
          float* packed = packed_ + (is_depthwise_ ? (tap * conv_.groups) + row
                                                   : (group_start + place) * inputs);
          float* plain = floats(conv_.weight) + (row * inputs * kernel) + positions[tap];
          for (Index i = 0; i < inputs; ++i) visit(packed[i], plain[i * kernel]);
        }
      }
    });
  }

  [[nodiscard]] StencilTile tile_of(const Stencil& stencil, const Array& source, Index group,
                                    Index first, Index rows) const {
    const Index channels = source.sizes[1] / (is_depthwise_ ? 1 : conv_.groups);
    return {&stencil, floats(source) + (group * channels), channels, source.sizes[1], first, rows};
  }

  [[nodiscard]] const float* bias_from(Index channel) const {
    return conv_.bias && conv_.part == ConvPart::forward ? floats(*conv_.bias) + channel : nullptr;
  }

  void apply(const Stencil& stencil, const Array& source, const Array& target) const {
    for_each_weight(stencil, [](float& packed, const float& plain) { packed = plain; });
    const Index columns = target.sizes[1] / conv_.groups;
    const Index width = piece_size(columns, pieces(columns, kTileColumns), kVector);
    const Index per_group = pieces(columns, width);
    const Index across = is_depthwise_ ? 1 : conv_.groups * per_group;
    const Index tiles = pieces(stencil.rows(), kTileRows);
    const Index height = piece_size(
        stencil.rows(), across % threads_ == 0 ? tiles : round_up(tiles, threads_), 2 * kGemmRows);
    take_tasks(pieces(stencil.rows(), height) * across, threads_, [&](int thread, Index task) {
      const Index first = task / across * height;
      const Index group = task % across / per_group;
      const Index column = task % across % per_group * width;
      const StencilTile tile =
          tile_of(stencil, source, group, first, std::min(height, stencil.rows() - first));
      if (is_depthwise_) return depthwise_sums(tile, packed_, bias_from(0), floats(target));
      multiply(tile, room_of(thread), target, group, column, std::min(width, columns - column));
    });
  }

  void multiply(const StencilTile& tile, const Room& room, const Array& target, Index group,
                Index column, Index width) const {
    const Stencil& stencil = *tile.stencil;
    const Index leading = target.sizes[1];
    const Index columns = leading / conv_.groups;
    const Index terms = stencil.taps() * tile.channels;
    const bool is_forward = conv_.part == ConvPart::forward;
    const Matrix weight{.data = packed_ + (group * columns * terms),
                        .transposed = is_forward,
                        .leading = is_forward ? terms : columns};
    float* start = floats(target) + (group * columns) + column;
    // The rows of a stride's phase are not evenly spaced.
    const bool is_direct = terms > 0 && stencil.rows() * leading == element_count(target.sizes);
    const Matrix out{.data = is_direct ? start + (tile.first * leading) : room.sums,
                     .leading = is_direct ? leading : width};
    if (terms == 0) std::fill_n(room.sums, tile.rows * width, 0.0F);
    const Index block = terms == 0 ? 1 : piece_size(terms, pieces(terms, kGemmDepth), kVector);
    for (Index term = 0; term < terms; term += block) {
      const Index depth = std::min(block, terms - term);
      gather_patches(tile, term, depth, room.patches, leading_);
      Matrix part = weight;
      part.data = element(weight, term, column);
      thread_multiply({.out = out,
                       .a = {.data = room.patches, .leading = leading_},
                       .b = part,
                       .m = tile.rows,
                       .n = width,
                       .k = depth,
                       .bias = term == 0 ? bias_from((group * columns) + column) : nullptr,
                       .accumulate = term > 0,
                       .block_depth = depth,
                       .block_width = round_up(width, kGemmPanel),
                       .packed = room.packed});
    }
    if (is_direct) return;
    stencil.for_each_line(tile.first, tile.rows, [&](const Line& line) {
      for (Index i = 0; i < line.count; ++i) {
        std::copy_n(room.sums + ((line.row + i - tile.first) * width), width,
                    start + ((line.target + (i * stencil.axes[2].target.step)) * leading));
      }
    });
  }

  /// Threads take blocks of the weight. Where those are too few, they also take shares of the rows,
  /// and each share sums into a copy of its own.
  bool weight_grad() {
    const Stencil stencil = forward_stencil(conv_.window);
    const Index terms = stencil.taps() * inputs_;
    const Index wanted = round_up(pieces(terms, kTileColumns), threads_);
    const Index width = piece_size(terms, std::min(wanted, pieces(terms, kGemmPanel)), kVector);
    const Index across = pieces(terms, width);
    const Index blocks = is_depthwise_ ? 1 : conv_.groups * across;
    const Index height = std::min(stencil.rows(), kTileRows);
    Index shares = std::max<Index>(threads_ / blocks, 1);
    while (!reserve(shares, height, width, round_up(width, kGemmPanel), height, 0)) {
      if (shares == 1) return false;
      shares /= 2;
    }
    share_out(shares * weights_, threads_for(shares * weights_), [&](int, Index begin, Index end) {
      std::fill(packed_ + begin, packed_ + end, 0.0F);
    });
    take_tasks(shares * blocks, threads_, [&](int thread, Index task) {
      const Index share = task / blocks;
      const Index group = task % blocks / across;
      const Index end = stencil.rows() * (share + 1) / shares;
      for (Index first = stencil.rows() * share / shares; first < end; first += height) {
        const StencilTile tile =
            tile_of(stencil, conv_.x, group, first, std::min(height, end - first));
        const Index term = task % blocks % across * width;
        float* sums = packed_ + (share * weights_);
        is_depthwise_
            ? depthwise_weight_grad(tile, floats(conv_.y), sums)
            : add_gradient(tile, room_of(thread), sums + (group * outputs_ * terms) + term, group,
                           term, std::min(width, terms - term));
      }
    });
    for_each_weight(stencil, [shares, copy = weights_, adds = conv_.accumulate](const float& packed,
                                                                                float& plain) {
      float sum = packed;
      for (Index share = 1; share < shares; ++share) sum += (&packed)[share * copy];
      plain = adds ? plain + sum : sum;
    });
    return true;
  }

  void add_gradient(const StencilTile& tile, const Room& room, float* sums, Index group, Index term,
                    Index width) const {
    gather_patches(tile, term, width, room.patches, leading_);
    const Index channels = conv_.y.sizes[1];
    thread_multiply({.out = {.data = sums, .leading = tile.stencil->taps() * inputs_},
                     .a = {.data = floats(conv_.y) + (tile.first * channels) + (group * outputs_),
                           .transposed = true,
                           .leading = channels},
                     .b = {.data = room.patches, .leading = leading_},
                     .m = outputs_,
                     .n = width,
                     .k = tile.rows,
                     .accumulate = true,
                     .block_depth = tile.rows,
                     .block_width = round_up(width, kGemmPanel),
                     .packed = room.packed});
  }

  const Convolution& conv_;
  Index inputs_;  // of a group
  Index outputs_;
  Index weights_;
  bool is_depthwise_;
  int threads_;
  Index allowed_;  // this and the rest count floats
  Index leading_ = 0;
  Index patch_room_ = 0;
  Index gemm_room_ = 0;
  Index room_ = 0;
  Scratch scratch_;
  float* packed_ = nullptr;
};

}  // namespace

std::int64_t allowance_for(const Convolution& conv) {
  const auto shape = [](const Array& array) {
    return Shape(array.sizes.begin(), array.sizes.end());
  };
  return allowance(fast_conv_scratch(conv.part, conv.x.dtype, shape(conv.weight), shape(conv.y)));
}

bool float_convolve(const Convolution& conv) {
  return conv.x.dtype == DType::f32 && FloatConvolution(conv).run();
}

}  // namespace koila::cpu
