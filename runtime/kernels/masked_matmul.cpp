#include "runtime/kernels/masked_matmul.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "runtime/cost/masked_scratch.h"
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/map.h"

namespace koila {
namespace {

/// What other work costs, in the multiplications of a large product.
struct Overheads {
  double launch;
  double copy;  // of one element
  double rows;  // each product reads its other factor, which takes as long as so many rows
};
constexpr Overheads kCpuOverheads{3e5, 40, 16};
constexpr Overheads kGpuOverheads{2e9, 500, 200};

std::int64_t panel_rows(const MaskedProduct& product, const LiveRows& live) {
  return std::min(live.count, gathered_rows(live.size, product.on_gpu ? 1 : 0).constant().value());
}

/// A contiguous matrix in scratch.
struct Panel {
  Panel(const Backend& backend, DType dtype, std::int64_t rows, std::int64_t columns)
      : scratch(backend.allocate(rows * columns * element_bytes(dtype))),
        whole(contiguous_array(scratch.get(), dtype, {rows, columns})) {}

  Scratch scratch;
  Array whole;
};

void multiply_runs(const Backend& backend, const MaskedProduct& p, const LiveRows& live) {
  std::int64_t done = 0;
  const auto clear_until = [&](std::int64_t end) {
    if (!p.accumulate) fill(backend, narrow(p.out, 0, done, end - done), 0);
  };
  for (const auto [first, count] : live.runs) {
    clear_until(first);
    matmul(backend, narrow(p.out, 0, first, count), narrow(p.a, 0, first, count), p.b, p.bias,
           p.accumulate);
    done = first + count;
  }
  clear_until(live.size);
}

void sum_runs(const Backend& backend, const MaskedProduct& p, const LiveRows& live) {
  bool adds = p.accumulate;
  for (const auto [first, count] : live.runs) {
    matmul(backend, p.out, narrow(p.a, 1, first, count), narrow(p.b, 0, first, count), {}, adds);
    adds = true;
  }
  if (!adds) fill(backend, p.out, 0);
}

void multiply_gathered(const Backend& backend, const MaskedProduct& p, const LiveRows& live,
                       const Upload& upload) {
  std::vector<std::int64_t> on_host;
  on_host.reserve(live.count);
  for (const auto [first, count] : live.runs) {
    for (std::int64_t row = first; row < first + count; ++row) on_host.push_back(row);
  }
  const Array positions = upload(on_host);
  const Array left = p.summed ? transposed(p.a) : p.a;
  const Array& right = p.summed ? p.b : p.out;
  const std::int64_t most = panel_rows(p, live);
  const Panel lefts(backend, left.dtype, most, left.sizes[1]);
  const Panel rights(backend, right.dtype, most, right.sizes[1]);
  for (std::int64_t first = 0; first < live.count; first += most) {
    const std::int64_t rows = std::min(most, live.count - first);
    const Array index = narrow(positions, 0, first, rows);
    const Array x = narrow(lefts.whole, 0, 0, rows);
    const Array y = narrow(rights.whole, 0, 0, rows);
    const bool adds = p.accumulate || first > 0;
    take(backend, x, left, 0, index, {});
    if (p.summed) {
      take(backend, y, p.b, 0, index, {});
      matmul(backend, p.out, transposed(x), y, {}, adds);
    } else {
      matmul(backend, y, x, p.b, p.bias, /*accumulate=*/false);
      put(backend, p.out, y, 0, index, {}, adds);
    }
  }
}

void multiply_whole(const Backend& backend, const MaskedProduct& p) {
  matmul(backend, p.out, p.a, p.b, p.bias, /*accumulate=*/false);
  const std::array inputs{contiguous_array(p.mask.data, p.mask.dtype, {p.out.sizes[0], 1}), p.out};
  const MapConstant zero;
  const std::array<std::int64_t, kInstructionWidth> code{static_cast<int>(Opcode::where), 0, 1, 2};
  const std::array<std::int64_t, 2> sinks{3, static_cast<int>(Sink::assign)};
  map(backend, {.outputs = {&p.out, 1},
                .inputs = inputs,
                .shape = p.out.sizes,
                .compute = compute_type(p.out.dtype),
                .code = code,
                .constants = {&zero, 1},
                .sinks = sinks});
}

}  // namespace

LiveRows::LiveRows(std::span<const std::uint8_t> mask) : size(std::ssize(mask)) {
  for (std::int64_t row = 0; row < size; ++row) {
    if (mask[row] == 0) continue;
    if (row == 0 || mask[row - 1] == 0) runs.push_back({row, 0});
    ++runs.back().count;
    ++count;
  }
}

MaskedForm masked_form(const MaskedProduct& product, const LiveRows& live) {
  if (live.runs.size() <= 1) return MaskedForm::runs;
  const auto real = [](auto number) { return static_cast<double>(number); };
  const auto [launch, copy, rows] = product.on_gpu ? kGpuOverheads : kCpuOverheads;
  const double width = real(product.a.sizes[product.summed ? 0 : 1]);
  const double columns = real(product.b.sizes[1]);
  const auto products = [&](double calls, std::int64_t all_rows) {
    return (calls * launch) + (((calls * rows) + real(all_rows)) * width * columns);
  };
  const double runs = real(live.runs.size());
  const double by_runs = products(runs, live.count) + (product.summed ? 0 : runs * launch);
  double gathered = HUGE_VAL;
  if (const std::int64_t most = panel_rows(product, live); most > 0) {
    const double parts = std::ceil(real(live.count) / real(most));
    gathered = products(parts, live.count) + (2 * (parts + 1) * launch) +
               (real(live.count) * (width + columns) * copy);
  }
  const double whole = products(1, live.size) + launch + (real(live.size) * columns * copy);
  if (!product.summed && !product.accumulate && whole < std::min(by_runs, gathered))
    return MaskedForm::whole;
  return gathered < by_runs ? MaskedForm::gathered : MaskedForm::runs;
}

void masked_matmul(const Backend& backend, const MaskedProduct& product, const LiveRows& live,
                   const Upload& upload) {
  const Array& a = product.a;
  const Array& b = product.b;
  require(a.sizes.size() == 2 && b.sizes.size() == 2 && a.sizes[1] == b.sizes[0] &&
              product.out.sizes == DimVector{a.sizes[0], b.sizes[1]} &&
              a.sizes[product.summed ? 1 : 0] == live.size && !(product.summed && product.bias),
          "a masked product of ", live.size, " rows cannot multiply ", a, " by ", b, " into ",
          product.out);
  if (product.summed && !product.accumulate && live.runs.size() > 1 &&
      element_bytes(product.out.dtype) == 2) {
    // In 16 bits, the sum would be rounded after each run.
    const Panel sums(backend, DType::f32, a.sizes[0], b.sizes[1]);
    MaskedProduct wide = product;
    wide.out = sums.whole;
    masked_matmul(backend, wide, live, upload);
    copy(backend, product.out, sums.whole);
    return;
  }
  switch (masked_form(product, live)) {
    case MaskedForm::runs:
      return (product.summed ? sum_runs : multiply_runs)(backend, product, live);
    case MaskedForm::gathered:
      return multiply_gathered(backend, product, live, upload);
    case MaskedForm::whole:
      return multiply_whole(backend, product);
  }
}

}  // namespace koila
