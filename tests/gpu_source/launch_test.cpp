// What only large or odd launches reach, and what makes a new kernel.

#include <doctest/doctest.h>
#include <sys/mman.h>

#include <array>
#include <numeric>

#include "runtime/kernels/kernels.h"
#include "runtime/kernels/map.h"
#include "tests/gpu_source/emulator.h"

namespace koila::testing {
namespace {

/// Runs nothing.
class Observer final : public gpu::GpuBackend {
 public:
  Observer() : GpuBackend(c10::kCPU) {}
  mutable int compiled = 0;
  mutable std::vector<gpu::Launch> launches;

 private:
  [[nodiscard]] gpu::LoadedKernel load(const gpu::KernelSource& /*source*/) const override {
    ++compiled;
    return [this](const gpu::Launch& launch) { launches.push_back(launch); };
  }
  [[nodiscard]] Fault* fault_record() const override { return nullptr; }
};

/// total = sum of x * factor
void sum_scaled(const Backend& backend, const Array& total, const Array& x, const DimVector& shape,
                double factor) {
  const std::array<std::int64_t, 4> code{static_cast<int>(Opcode::mul), 0, 1, 0};
  const std::array<std::int64_t, 2> sinks{2, static_cast<int>(Sink::sum)};
  const MapConstant constant{.real = factor};
  map(backend, {.outputs = {&total, 1},
                .inputs = {&x, 1},
                .shape = shape,
                .code = code,
                .constants = {&constant, 1},
                .sinks = sinks});
}

Array unread(const DimVector& sizes) { return contiguous_array(nullptr, DType::f32, sizes); }

TEST_CASE("new sizes, strides, addresses and constants compile nothing") {
  const Observer observer;
  for (const std::int64_t rows : {2, 3, 64, 1000, 100001}) {
    for (const std::int64_t width : {2, 7, 64, 1001}) {
      const Array x = narrow(unread({rows, 3, width + (rows % 2)}), 2, rows % 2, width);
      sum_scaled(observer, unread({rows, 3, 1}), x, x.sizes, static_cast<double>(width));
    }
  }
  CHECK(observer.compiled == 1);
}

TEST_CASE("sums of rows, of columns and of everything have threads to fill a GPU") {
  // An H100 holds 132 * 2,048 threads, and needs about half of them to use its bandwidth.
  constexpr unsigned kEnough = 132 * 1024 * 95 / 100;
  for (const DimVector& shape :
       {DimVector{401408, 64}, DimVector{16384, 2048}, DimVector{64, 128256}}) {
    for (const DimVector& kept :
         {DimVector{shape[0], 1}, DimVector{1, shape[1]}, DimVector{1, 1}}) {
      const Observer observer;
      sum_scaled(observer, unread(kept), unread(shape), shape, 1);
      const gpu::Launch& first = observer.launches.at(0);
      INFO(unread(shape), " to ", unread(kept));
      CHECK(first.blocks * first.shares * first.threads >= kEnough);
    }
  }
}

TEST_CASE("a thread's many short sums make one exact total") {
  // Each thread gets 20 packs, which is more than one short sum. In float32 the total would round.
  constexpr std::int64_t kRows = std::int64_t{20} << 14U;
  std::array<float, 64> row{};
  std::iota(row.begin(), row.end(), 1001.0F);
  for (const std::int64_t kept : {1, 64}) {
    std::array<double, 64> totals{};
    sum_scaled(emulator(), contiguous_array(totals.data(), DType::f64, {1, kept}),
               contiguous_array(row.data(), DType::f32, {1, 64}), {kRows + 1, 64}, 1);
    CHECK(totals[0] == (kRows + 1) * (kept == 1 ? 64 * 1032.5 : 1001.0));
    CHECK(totals[63] == (kept == 1 ? 0 : (kRows + 1) * 1064.0));
  }
}

TEST_CASE("offsets beyond 32 bits reach their elements") {
  constexpr std::int64_t kFar = (std::int64_t{1} << 32U) + 64;
  void* memory = mmap(nullptr, kFar + 64, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(memory != MAP_FAILED);
  const Array far{.data = memory, .dtype = DType::u8, .sizes = {2, 3, 5}, .strides = {kFar, 8, 1}};
  std::array<float, 30> values{};
  std::iota(values.begin(), values.end(), 0.0F);
  copy(emulator(), far, contiguous_array(values.data(), DType::f32, far.sizes));
  CHECK(static_cast<std::uint8_t*>(memory)[kFar + (2 * 8) + 4] == 29);
  std::array<float, 2> totals{};
  sum_scaled(emulator(), contiguous_array(totals.data(), DType::f32, {2, 1, 1}), far, far.sizes, 1);
  CHECK(totals == std::array<float, 2>{15 * 7, 15 * 22});
  munmap(memory, kFar + 64);
}

TEST_CASE("a convolution covers a batch that is more than one slab") {
  // Each sample has 24 MiB, so the slabs hold two samples and one. Sample n is all n + 1.
  constexpr std::int64_t kLength = 6 << 20;
  std::vector<float> samples(3 * kLength);
  for (int n = 0; n < 3; ++n) std::fill_n(&samples[n * kLength], kLength, n + 1);
  std::array<float, 2> weight{1, 10};
  std::array<float, 18> y{};
  Convolution conv{.x = contiguous_array(samples.data(), DType::f32, {3, 1, kLength}),
                   .weight = contiguous_array(weight.data(), DType::f32, {1, 1, 2}),
                   .y = contiguous_array(y.data(), DType::f32, {3, 1, 6})};
  const std::array<std::int64_t, 1> stride{1 << 20};
  const std::array<std::int64_t, 1> zero{0};
  const std::array<std::int64_t, 1> one{1};
  const WindowOptions options{.stride = stride, .padding = zero, .dilation = one};
  convolve(emulator(), conv, options);
  CHECK(std::array{y[0], y[6], y[17]} == std::array<float, 3>{11, 22, 33});
  conv.part = ConvPart::weight_grad;
  convolve(emulator(), conv, options);
  CHECK(weight[0] == 6 * (11 + (2 * 22) + (3 * 33)));
}

}  // namespace
}  // namespace koila::testing
