#include "runtime/kernels/attention/cpu_attention.h"

#include <algorithm>
#include <atomic>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "runtime/cost/attention_scratch.h"
#include "runtime/kernels/cpu/gemm_blocks.h"
#include "runtime/kernels/cpu/host.h"
#include "runtime/kernels/cpu/pieces.h"
#include "runtime/kernels/cpu/vectorised.h"
#include "runtime/kernels/float_math.h"

namespace koila::attention {
namespace {

using cpu::pieces;
using cpu::round_up;
using Index = std::int64_t;

/// A tile's rows are padded to whole vectors, with hidden scores.
constexpr Index kLanes = 16;

// Loops over one row, each compiled for every instruction set.

void scale_row(float* to, const float* from, Index count, float factor) {
#pragma omp simd
  for (Index j = 0; j < count; ++j) to[j] = from[j] * factor;
}

void add_row(float* to, const float* from, Index count, float factor) {
#pragma omp simd
  for (Index j = 0; j < count; ++j) to[j] += from[j] * factor;
}

void apply_gate(float* row, const std::uint8_t* gate, Index count) {
#pragma omp simd
  for (Index j = 0; j < count; ++j) row[j] = gate[j] != 0 ? row[j] : 0.0F;
}

bool all_below(const float* row, Index count, float bound) {
  int others = 0;
#pragma omp simd reduction(| : others)
  for (Index j = 0; j < count; ++j) others |= static_cast<int>(!(row[j] < bound));
  return others == 0;
}

/// Turns scores into exponentials below the highest so far, and scales what is summed to match.
/// A NaN need not win the maximum, since it reaches the sum.
void exponentiate(float* scores, Index count, float* statistics, float* total, Index width) {
  float peak = statistics[0];
#pragma omp simd reduction(max : peak)
  for (Index j = 0; j < count; ++j) peak = scores[j] > peak ? scores[j] : peak;
  const float shift = peak == -HUGE_VALF ? 0.0F : peak;
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index j = 0; j < count; ++j) sum += scores[j] = float_math::exp(scores[j] - shift);
  if (peak != statistics[0]) {
    const float shrink = float_math::exp(statistics[0] - shift);
    statistics[1] *= shrink;
    scale_row(total, total, width, shrink);
  }
  statistics[0] = peak;
  statistics[1] += sum;
}

void normalise(float* scores, Index count, const float* statistics) {
  const float shift = statistics[1] == 0 ? 0.0F : statistics[0];
  const float factor = statistics[1] == 0 ? 0.0F : 1 / statistics[1];
#pragma omp simd
  for (Index j = 0; j < count; ++j) scores[j] = float_math::exp(scores[j] - shift) * factor;
}

/// From the weights' gradients to the scores'. `mean` is the former's, under the weights.
/// It comes from the rounded output, so a tile that holds the whole row finds it again.
void differentiate_softmax(float* slopes, const float* weights, Index count, float mean) {
  float mass = 0;
  float moment = 0;
#pragma omp simd reduction(+ : mass, moment)
  for (Index j = 0; j < count; ++j) {
    mass += weights[j];
    moment += weights[j] * slopes[j];
  }
  if (mass > 1 - (4 * FLT_EPSILON)) mean = moment / mass;
#pragma omp simd
  for (Index j = 0; j < count; ++j) slopes[j] = weights[j] * (slopes[j] - mean);
}

float dot(const float* a, const float* b, Index count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (Index j = 0; j < count; ++j) sum += a[j] * b[j];
  return sum;
}

template <auto Function, class... Arguments>
auto fast(Arguments... arguments) {
  static const auto kCopy = cpu::vectorised<Function>();
  return kCopy(arguments...);
}

/// A query, or with `member` at 0, a key.
struct Row {
  Index sample = 0;
  Index head = 0;
  Index member = 0;  // of the group
  Index position = 0;
};

template <class T = float>
T* row_of(const Array& array, const Row& row) {
  return static_cast<T*>(array.data) + (row.sample * array.strides[0]) +
         (row.head * array.strides[1]) + (row.member * array.strides[2]) +
         (row.position * array.strides[3]);
}

/// How a call is cut into tiles, and shared among threads. A tile's rows are queries of all the
/// heads in a group, position by position, so that they share the packing of keys and values.
struct Tiling {
  Tiling(const Arrays& arrays, bool backward)
      : heads(arrays.query.sizes[0] * arrays.query.sizes[1]),
        group(arrays.query.sizes[2]),
        queries(arrays.query.sizes[3]),
        keys(arrays.key.sizes[3]),
        key_width(arrays.key.sizes[4]),
        value_width(arrays.value.sizes[4]) {
    const Index work = heads * group * queries * keys * (key_width + value_width);
    threads = static_cast<int>(std::clamp<Index>(work / kProductGrain, 1, cpu::thread_count()));
    if (heads < 4 * threads) parts = threads / std::gcd(heads, threads);
    const auto even = [&](Index size, Index most, Index unit, Index multiple) {
      return round_up(pieces(size, round_up(pieces(size, most), multiple)), unit);
    };
    rows = std::min(group * queries, even(group * queries, kTileQueries, cpu::kGemmRows, parts));
    columns = even(keys, kTileKeys, kLanes, backward ? parts : 1);
    side = std::min(std::max({rows, columns, key_width, value_width}), kTileKeys);
    // As attention_scratch.h plans it.
    room = round_up(
        packed() + ((backward ? 2 : 1) * rows * (columns + (2 * key_width) + value_width + 1)),
        kLanes);
  }

  [[nodiscard]] Index packed() const { return side * (round_up(side, kGemmPanel) + kGemmBand); }
  [[nodiscard]] Index bands() const { return pieces(group * queries, rows); }
  [[nodiscard]] Range band(Index number) const {
    return {number * rows, std::min((number + 1) * rows, group * queries)};
  }

  Index heads;  // of keys, in all samples
  Index group;
  Index queries;
  Index keys;
  Index key_width;
  Index value_width;
  int threads = 1;
  Index parts = 1;  // how many threads share a head of keys
  Index rows = 0;
  Index columns = 0;
  Index side = 0;  // of a product's packed block
  Index room = 0;  // floats for each thread
};

/// One thread's work on one band of queries.
class Band {
 public:
  Band(const Arrays& arrays, const KeyRanges& ranges, const Tiling& tiling, float* room,
       const Row& head, Range rows)
      : arrays_(arrays),
        ranges_(ranges),
        tiling_(tiling),
        head_(head),
        rows_(rows),
        seen_(ranges.of(head.sample,
                        Range{rows.first / tiling.group, pieces(rows.last, tiling.group)})),
        packed_(room),
        free_(room + tiling.packed()),
        scores_(take(tiling.columns)),
        queries_(take(tiling.key_width)) {
    for_rows([&](Index i, const Row& query) {
      std::copy_n(row_of(arrays.query, query), tiling.key_width, row(queries_, i));
    });
  }

  void forward(bool zero_masked) {
    const Index width = tiling_.value_width;
    const Matrix totals = take(width);
    std::fill_n(row(totals, 0), rows_.size() * width, 0.0F);
    for_rows([&](Index, const Row& query) {
      statistics(query)[0] = -HUGE_VALF;
      statistics(query)[1] = 0;
    });
    for (Index first = seen_.first; first < seen_.last; first += tiling_.columns) {
      const Range keys{first, std::min(first + tiling_.columns, seen_.last)};
      if (is_hidden(keys)) continue;
      score(keys, 0, [&](Index i, const Row& query, Index padded) {
        fast<exponentiate>(row(scores_, i), padded, statistics(query), row(totals, i), width);
      });
      multiply(totals, scores_, from_key(arrays_.value, first), {rows_.size(), width, keys.size()},
               true);
    }
    for_rows([&](Index i, const Row& query) {
      const float sum = statistics(query)[1];
      float* out = row_of(arrays_.out, query);
      if (sum == 0) {
        std::fill_n(out, width, zero_masked ? 0.0F : NAN);
      } else {
        fast<scale_row>(out, row(totals, i), width, 1 / sum);
      }
    });
  }

  /// For the columns of tiles whose numbers are `part`, modulo the number of parts.
  void backward(const Array& out_gradient, const std::array<std::optional<Array>, 4>& gradients,
                Index part) {
    const auto& [by_query, by_key, by_value, by_bias] = gradients;
    const Index rows = rows_.size();
    const Matrix scaled = take(tiling_.key_width);
    const Index width = tiling_.value_width;
    const Matrix slopes = take(tiling_.columns);
    const Matrix given = take(width);
    const Matrix totals = take(tiling_.key_width);
    float* means = row(take(1), 0);
    std::fill_n(row(totals, 0), rows * tiling_.key_width, 0.0F);
    for_rows([&](Index i, const Row& query) {
      fast<scale_row>(row(scaled, i), row(queries_, i), tiling_.key_width, arrays_.scale);
      // A query that sees no key adds nothing, though its row may hold NaN.
      const bool sees = statistics(query)[1] != 0;
      std::copy_n(row_of(out_gradient, query), width, row(given, i));
      if (!sees) std::fill_n(row(given, i), width, 0.0F);
      means[i] = sees ? fast<dot>(row(given, i), row_of(arrays_.out, query), width) : 0;
    });
    for (Index column = part; column * tiling_.columns < seen_.last; column += tiling_.parts) {
      const Range keys{std::max(column * tiling_.columns, seen_.first),
                       std::min((column + 1) * tiling_.columns, seen_.last)};
      if (keys.size() <= 0 || is_hidden(keys)) continue;
      score(keys, tiling_.parts - 1, [&](Index i, const Row& query, Index padded) {
        fast<normalise>(row(scores_, i), padded, statistics(query));
        if (gradients[2]) prefetch(*gradients[2], keys, i);
      });
      if (by_value) {
        multiply(from_key(*by_value, keys.first), turned(scores_), given,
                 {keys.size(), width, rows}, true);
      }
      if (!by_query && !by_key && !by_bias) continue;
      multiply(slopes, given, from_key(arrays_.value, keys.first, true), {rows, keys.size(), width},
               false);
      for_rows([&](Index i, const Row& query) {
        float* own = row(slopes, i);
        fast<differentiate_softmax>(own, row(scores_, i), keys.size(), means[i]);
        hide(own, query, keys, 0);  // they are 0 already, unless the row holds a NaN
        if (gradients[1]) prefetch(*gradients[1], keys, i);
        if (gradients[3])
          fast<add_row>(row_of(*gradients[3], query) + keys.first, own, keys.size(), 1.0F);
        if (arrays_.gate) fast<apply_gate>(own, gate(query) + keys.first, keys.size());
      });
      if (by_key) {
        multiply(from_key(*by_key, keys.first), turned(slopes), scaled,
                 {keys.size(), tiling_.key_width, rows}, true);
      }
      if (by_query) {
        multiply(totals, slopes, from_key(arrays_.key, keys.first),
                 {rows, tiling_.key_width, keys.size()}, true);
      }
    }
    if (!by_query) return;
    for_rows([&](Index i, const Row& query) {
      fast<add_row>(row_of(*gradients[0], query), row(totals, i), tiling_.key_width, arrays_.scale);
    });
  }

 private:
  static float* row(const Matrix& matrix, Index i) { return cpu::element(matrix, i, 0); }
  static Matrix turned(Matrix matrix) {
    matrix.transposed = true;
    return matrix;
  }

  [[nodiscard]] Matrix from_key(const Array& array, Index key, bool transposed = false) const {
    return {row_of(array, {head_.sample, head_.head, 0, key}), DType::f32, transposed,
            array.strides[3]};
  }

  /// Keys' rows lie apart, where the processor does not foresee them. This asks for row i's share.
  void prefetch(const Array& array, Range keys, Index i) const {
    const Index each = pieces(keys.size(), rows_.size());
    for (Index key = keys.first + (i * each);
         key < std::min(keys.first + ((i + 1) * each), keys.last); ++key) {
      const float* start = row(from_key(array, key), 0);
      for (Index j = 0; j < array.sizes[4]; j += kLanes) __builtin_prefetch(start + j, 0, 2);
    }
  }

  Matrix take(Index width) {
    return {std::exchange(free_, free_ + (tiling_.rows * width)), DType::f32, false, width};
  }

  template <class Visit>
  void for_rows(const Visit& visit) const {
    Row query{head_.sample, head_.head, rows_.first % tiling_.group, rows_.first / tiling_.group};
    for (Index i = 0; i < rows_.size(); ++i) {
      visit(i, query);
      if (++query.member == tiling_.group)
        query = {query.sample, query.head, 0, query.position + 1};
    }
  }

  [[nodiscard]] float* statistics(const Row& query) const {
    return row_of(arrays_.statistics, query);
  }
  [[nodiscard]] const std::uint8_t* gate(const Row& query) const {
    return row_of<std::uint8_t>(*arrays_.gate, query);
  }

  /// `sizes` are m, n and k.
  void multiply(const Matrix& out, const Matrix& a, const Matrix& b, std::array<Index, 3> sizes,
                bool accumulate) const {
    cpu::thread_multiply({.out = out,
                          .a = a,
                          .b = b,
                          .m = sizes[0],
                          .n = sizes[1],
                          .k = sizes[2],
                          .accumulate = accumulate,
                          .block_depth = tiling_.side,
                          .block_width = round_up(tiling_.side, kGemmPanel),
                          .packed = packed_});
  }

  /// True if the masks leave none of these keys a share for any of the band's queries.
  [[nodiscard]] bool is_hidden(Range keys) const {
    const auto hides = [&](const Limit& limit) {
      Index most = INT64_MIN;
      for_rows([&](Index, const Row& query) {
        most = std::max(most, entry(limit.queries, head_.sample, query.position));
      });
      for (Index j = keys.first; j < keys.last; ++j) {
        if (entry(limit.keys, head_.sample, j) <= most) return false;
      }
      return true;
    };
    if (ranges_.has_holes() && std::ranges::any_of(arrays_.limits, hides)) return true;
    bool hidden = arrays_.bias.has_value();
    for_rows([&](Index, const Row& query) {
      // Models also mask with the lowest finite number, which hides a key beside any ordinary one.
      hidden = hidden && fast<all_below>(row_of(*arrays_.bias, query) + keys.first, keys.size(),
                                         statistics(query)[0] > -1e20F ? -1e30F : -FLT_MAX);
    });
    return hidden;
  }

  /// Puts `fill` where the limits hide a key, and in the row's padding.
  void hide(float* own, const Row& query, Range keys, float fill) const {
    for (std::size_t n = 0; ranges_.has_holes() && n < arrays_.limits.size(); ++n) {
      const Limit& limit = arrays_.limits[n];
      const Index most = entry(limit.queries, head_.sample, query.position);
      for (Index j = 0; j < keys.size(); ++j)
        own[j] = entry(limit.keys, head_.sample, keys.first + j) <= most ? own[j] : fill;
    }
    const Range seen = ranges_.of(head_.sample, query.position);
    const auto place = [&](Index key) {
      return own + (std::clamp(key, keys.first, keys.last) - keys.first);
    };
    std::fill(own, place(seen.first), fill);
    std::fill(place(seen.last), own + round_up(keys.size(), kLanes), fill);
  }

  /// Fills the tile, and hands on each row with its padded length. The next tile comes after
  /// `skipped` others.
  template <class Visit>
  void score(Range keys, Index skipped, const Visit& visit) const {
    multiply(scores_, queries_, from_key(arrays_.key, keys.first, true),
             {rows_.size(), keys.size(), tiling_.key_width}, false);
    const Index padded = round_up(keys.size(), kLanes);
    const Index first = std::min(keys.last + (skipped * tiling_.columns), seen_.last);
    const Range next{first, std::min(first + tiling_.columns, seen_.last)};
    for_rows([&](Index i, const Row& query) {
      float* own = row(scores_, i);
      fast<scale_row>(own, own, padded, arrays_.scale);
      if (arrays_.gate) fast<apply_gate>(own, gate(query) + keys.first, keys.size());
      if (arrays_.bias)
        fast<add_row>(own, row_of(*arrays_.bias, query) + keys.first, keys.size(), 1.0F);
      hide(own, query, keys, -HUGE_VALF);
      visit(i, query, padded);
      prefetch(arrays_.value, keys, i);
      prefetch(arrays_.key, next, i);
    });
  }

  const Arrays& arrays_;
  const KeyRanges& ranges_;
  const Tiling& tiling_;
  Row head_;
  Range rows_;
  Range seen_;
  float* packed_;
  float* free_;
  Matrix scores_;
  Matrix queries_;
};

/// One call's tiles and threads.
class Work {
 public:
  Work(const Arrays& arrays, bool backward)
      : arrays_(arrays),
        tiling_(arrays, backward),
        ranges_(arrays.limits, arrays.query.sizes[0], tiling_.queries, tiling_.keys),
        scratch_(cpu::allocate(4 * tiling_.room * tiling_.threads)) {}

  [[nodiscard]] const Tiling& tiling() const { return tiling_; }

  [[nodiscard]] Band band(int thread, Index head, Index number) const {
    const Index heads = arrays_.query.sizes[1];
    return {arrays_,
            ranges_,
            tiling_,
            static_cast<float*>(scratch_.get()) + (thread * tiling_.room),
            {head / heads, head % heads},
            tiling_.band(number)};
  }

  /// Masks make tasks uneven, so threads take them as they finish. No two write the same place, so
  /// the result does not depend on which thread takes which.
  template <class Task>
  void run(Index count, const Task& task) const {
    std::atomic<Index> next = 0;
    cpu::share_out(tiling_.threads, tiling_.threads, [&](int thread, Index, Index) {
      for (Index number = next++; number < count; number = next++) task(thread, number);
    });
  }

 private:
  const Arrays& arrays_;
  Tiling tiling_;
  KeyRanges ranges_;
  Scratch scratch_;
};

}  // namespace

void forward_in_tiles(const Arrays& arrays, bool zero_masked) {
  const Work work(arrays, false);
  work.run(work.tiling().heads * work.tiling().bands(), [&](int thread, Index task) {
    work.band(thread, task / work.tiling().bands(), task % work.tiling().bands())
        .forward(zero_masked);
  });
}

void backward_in_tiles(const Arrays& arrays, const Array& out_gradient,
                       const std::array<std::optional<Array>, 4>& gradients) {
  const Work work(arrays, true);
  // A tile adds to its queries' gradients and to its keys'. So threads that share a head each keep
  // their own bands, and pass the columns round.
  const Index parts = work.tiling().parts;
  for (Index round = 0; round < parts; ++round) {
    work.run(work.tiling().heads * parts, [&](int thread, Index task) {
      for (Index number = task % parts; number < work.tiling().bands(); number += parts)
        work.band(thread, task / parts, number)
            .backward(out_gradient, gradients, (task + round) % parts);
    });
  }
}

}  // namespace koila::attention
