// Softmax and top-k, a row at a time.

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "runtime/kernels/cpu/forms.h"
#include "runtime/kernels/cpu/host.h"
#include "runtime/kernels/cpu/reduce_run.h"
#include "runtime/kernels/cpu/vectorised.h"

namespace koila::cpu {
namespace {

/// Calls visit(start, count) for each piece of [begin, end).
template <int Size, class Visitor>
void for_each_piece(std::int64_t begin, std::int64_t end, const Visitor& visit) {
  for (std::int64_t start = begin; start < end; start += Size) {
    visit(start, static_cast<int>(std::min<std::int64_t>(Size, end - start)));
  }
}

template <class T>
void softmax_row(T* out, const T* x, std::int64_t length, bool zero_masked) {
  using W = Wide<T>;
  constexpr int kPiece = 1024;  // short enough for a sum in W
  W top = identity_of<W>(ReduceOp::max);
  for_each_piece<kPiece>(0, length, [&](std::int64_t start, int count) {
    const auto read = [&](int i) { return convert_to<W>(x[start + i]); };
    top = combine(ReduceOp::max, top, reduce_run<ReduceOp::max, W>(count, read));
  });
  if (zero_masked && top == identity_of<W>(ReduceOp::max)) {
    std::fill_n(out, length, T{});
    return;
  }
  // Rounding the exponentials to 16 bits would lose too much, so those are computed twice.
  const auto exponential = [&](std::int64_t i) {
    return float_math::exp(convert_to<W>(x[i]) - top);
  };
  double sum = 0;
  for_each_piece<kPiece>(0, length, [&](std::int64_t start, int count) {
    sum += reduce_run<ReduceOp::sum, W>(count, [&](int i) {
      const W value = exponential(start + i);
      if constexpr (!kIsHalf<T>) {
        out[start + i] = value;
      }
      return value;
    });
  });
  const W scale = W{1} / static_cast<W>(sum);
#pragma GCC ivdep
  for (std::int64_t i = 0; i < length; ++i) {
    out[i] = convert_to<T>(scale * (kIsHalf<T> ? exponential(i) : convert_to<W>(out[i])));
  }
}

template <class T>
void softmax_rows(const Softmax& work, std::int64_t begin, std::int64_t end) {
  for (std::int64_t row = begin; row < end; ++row) {
    const auto offsets = offsets_at(work.rows, row);
    softmax_row(static_cast<T*>(work.out) + offsets[1], static_cast<const T*>(work.x) + offsets[0],
                work.length, work.zero_masked);
  }
}

/// May say yes for NaN alone.
template <class T, bool Largest>
bool any_beats(const T* x, int count, T worst) {
  const auto bar = convert_to<Wide<T>>(worst);
  int found = 0;
  for (int i = 0; i < count; ++i) {
    const auto value = convert_to<Wide<T>>(x[i]);
    found |= static_cast<int>(!(Largest ? value <= bar : value >= bar));
  }
  return found != 0;
}

/// Top-k of a few floats without a heap, whose branches cost more than a second pass over the row.
/// The k-th best of the lanes' best entries is a bar that k entries reach, and seldom many more.
/// False, with nothing written, if ties or NaN leave that to the heap.
template <bool Largest>
bool topk_over_bar(float* out, std::int64_t* indices, std::int64_t k, const float* x,
                   std::int64_t length) {
  constexpr int kLanes = 32;
  constexpr int kPiece = 16;
  if (2 * k > kLanes || length < kLanes) return false;
  const auto score = [&](std::int64_t i) { return Largest ? x[i] : -x[i]; };

  std::array<float, kLanes> best{};
  best.fill(-std::numeric_limits<float>::infinity());
  for (std::int64_t start = 0; start + kLanes <= length; start += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      best[lane] = score(start + lane) > best[lane] ? score(start + lane) : best[lane];
    }
  }
  std::array<int, kLanes> reached{};
  for (const float other : best) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane)
      reached[lane] += static_cast<int>(other >= best[lane]);
  }
  const float bar = reduce_run<ReduceOp::max, float>(kLanes, [&](int lane) {
    return reached[lane] >= k ? best[lane] : -std::numeric_limits<float>::infinity();
  });

  std::array<std::int64_t, kLanes + kPiece> places{};
  int found = 0;
  for (std::int64_t start = 0; start < length; start += kPiece) {
    const int count = static_cast<int>(std::min<std::int64_t>(kPiece, length - start));
    unsigned passing = 0;
    const auto mark = [&](int end) {
#pragma omp simd reduction(| : passing)
      for (int i = 0; i < end; ++i) passing |= score(start + i) < bar ? 0U : 1U << i;
    };
    if (count == kPiece) {
      mark(kPiece);  // a constant count needs no loop
    } else {
      mark(count);
    }
    for (; passing != 0; passing &= passing - 1)
      places[found++] = start + std::countr_zero(passing);
    if (found > kLanes) return false;
  }

  std::array<int, kLanes> ranks{};
  for (int i = 0; i < found; ++i) best[i] = score(places[i]);
  for (int i = 0; i < found; ++i) {
    const float other = best[i];
    if (is_nan(other)) return false;
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      ranks[lane] += static_cast<int>(i < lane ? other >= best[lane] : other > best[lane]);
    }
  }
  for (int i = 0; i < found; ++i) {
    if (ranks[i] >= k) continue;
    out[ranks[i]] = x[places[i]];
    indices[ranks[i]] = places[i];
  }
  return true;
}

template <class T, bool Largest>
void topk_rows(const Topk& work, std::int64_t begin, std::int64_t end) {
  constexpr int kPiece = 64;
  for (std::int64_t row = begin; row < end; ++row) {
    const auto offsets = offsets_at(work.rows, row);
    const T* x = static_cast<const T*>(work.x) + offsets[0];
    T* out = static_cast<T*>(work.out) + offsets[1];
    std::int64_t* indices = work.indices + offsets[2];
    if constexpr (std::is_same_v<T, float>) {
      if (topk_over_bar<Largest>(out, indices, work.k, x, work.length)) continue;
    }
    Ranking<T> ranking(out, indices, work.k, Largest);
    ranking.start(x);
    // Soon few entries get in, and one vector comparison dismisses a whole piece.
    for_each_piece<kPiece>(work.k, work.length, [&](std::int64_t start, int count) {
      if (count < kPiece || any_beats<T, Largest>(x + start, kPiece, ranking.worst())) {
        for (std::int64_t i = start; i < start + count; ++i) {
          ranking.offer(x[i], i);
        }
      }
    });
    ranking.sort();
  }
}

template <class Work>
void run_rows(void (*run)(const Work&, std::int64_t, std::int64_t), const Work& work) {
  share_out(work.rows.count, threads_for(4 * work.rows.count * work.length),
            [&](int, std::int64_t begin, std::int64_t end) { run(work, begin, end); });
}

}  // namespace

void softmax(const Softmax& work) {
  visit_floating(work.dtype, [&]<class T>(T) {
    run_rows(vectorised<softmax_rows<T>, !std::is_same_v<T, double>>(), work);
  });
}

void topk(const Topk& work) {
  visit_ordered(work.dtype, [&]<class T>(T) {
    constexpr bool kCommon = std::is_same_v<T, float>;
    run_rows(work.largest ? vectorised<topk_rows<T, true>, kCommon>()
                          : vectorised<topk_rows<T, false>, kCommon>(),
             work);
  });
}

}  // namespace koila::cpu
