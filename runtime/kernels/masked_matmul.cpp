#include "runtime/kernels/masked_matmul.h"

#include <algorithm>

#include "runtime/cost/masked_scratch.h"
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/map.h"

namespace koila {
namespace {

/// Runs of so many rows pay for reading the other factor once more.
constexpr std::int64_t kLongRun = 128;
constexpr std::int64_t kFewRuns = 4;
static_assert(2 * kFewRuns >= kGatheredParts, "any more runs must leave a row for each part");

/// A contiguous matrix in scratch.
struct Panel {
  Panel(const Backend& backend, DType dtype, std::int64_t rows, std::int64_t columns)
      : scratch(backend.allocate(rows * columns * element_bytes(dtype))),
        whole(contiguous_array(scratch.get(), dtype, {rows, columns})) {}

  Scratch scratch;
  Array whole;
};

void multiply_runs(const Backend& backend, const Array& out, const Array& a, const Array& b,
                   const std::optional<Array>& bias, const LiveRows& live, bool accumulate) {
  std::int64_t done = 0;
  const auto clear_until = [&](std::int64_t end) {
    if (!accumulate) fill(backend, narrow(out, 0, done, end - done), 0);
  };
  for (const auto [first, count] : live.runs()) {
    clear_until(first);
    matmul(backend, narrow(out, 0, first, count), narrow(a, 0, first, count), b, bias, accumulate);
    done = first + count;
  }
  clear_until(live.size());
}

void sum_runs(const Backend& backend, const Array& out, const Array& a, const Array& b,
              const LiveRows& live, bool accumulate) {
  for (const auto [first, count] : live.runs()) {
    matmul(backend, out, narrow(a, 1, first, count), narrow(b, 0, first, count), {}, accumulate);
    accumulate = true;
  }
  if (!accumulate) fill(backend, out, 0);
}

/// Takes the live rows into panels, a part at a time.
void multiply_gathered(const Backend& backend, const Array& out, const Array& a, const Array& b,
                       const std::optional<Array>& bias, const Array& positions, bool summed,
                       bool accumulate) {
  const Array left = summed ? transposed(a) : a;
  const Array& right = summed ? b : out;
  const std::int64_t count = positions.sizes[0];
  const std::int64_t most = std::min({count, left.sizes[0] / kGatheredParts, kGatheredRows});
  const Panel lefts(backend, left.dtype, most, left.sizes[1]);
  const Panel rights(backend, right.dtype, most, right.sizes[1]);
  for (std::int64_t first = 0; first < count; first += most, accumulate = true) {
    const std::int64_t rows = std::min(most, count - first);
    const Array index = narrow(positions, 0, first, rows);
    const Array x = narrow(lefts.whole, 0, 0, rows);
    const Array y = narrow(rights.whole, 0, 0, rows);
    take(backend, x, left, 0, index, {});
    if (summed) {
      take(backend, y, b, 0, index, {});
      matmul(backend, out, transposed(x), y, {}, accumulate);
    } else {
      matmul(backend, y, x, b, bias, /*accumulate=*/false);
      put(backend, out, y, 0, index, {}, accumulate);
    }
  }
}

}  // namespace

LiveRows::LiveRows(std::span<const std::uint8_t> mask) : size_(std::ssize(mask)) {
  for (std::int64_t row = 0; row < size_; ++row) {
    if (mask[row] == 0) continue;
    if (row == 0 || mask[row - 1] == 0) runs_.push_back({row, 0});
    ++runs_.back().count;
    ++count_;
  }
}

bool LiveRows::is_scattered() const {
  return std::ssize(runs_) > std::max(kFewRuns, count_ / kLongRun);
}

std::vector<std::int64_t> LiveRows::positions() const {
  std::vector<std::int64_t> all;
  all.reserve(count_);
  for (const auto [first, count] : runs_) {
    for (std::int64_t row = first; row < first + count; ++row) all.push_back(row);
  }
  return all;
}

void masked_matmul(const Backend& backend, const Array& out, const Array& a, const Array& b,
                   const std::optional<Array>& bias, const LiveRows& live,
                   const std::optional<Array>& positions, bool summed, bool accumulate) {
  require(a.sizes.size() == 2 && b.sizes.size() == 2 && a.sizes[1] == b.sizes[0] &&
              out.sizes == DimVector{a.sizes[0], b.sizes[1]} &&
              a.sizes[summed ? 1 : 0] == live.size() && !(summed && bias),
          "a masked product of ", live.size(), " rows cannot multiply ", a, " by ", b, " into ",
          out);
  if (live.is_scattered()) {
    multiply_gathered(backend, out, a, b, bias, positions.value(), summed, accumulate);
  } else if (summed) {
    sum_runs(backend, out, a, b, live, accumulate);
  } else {
    multiply_runs(backend, out, a, b, bias, live, accumulate);
  }
}

}  // namespace koila
