#pragma once

// What a device must provide. The kernels check their arguments and reduce every call to these.
// Nothing that reaches a backend is empty.

#include <cstdint>
#include <memory>
#include <optional>
#include <variant>

#include "runtime/cost/scratch.h"
#include "runtime/kernels/array.h"
#include "runtime/kernels/index_grids.h"
#include "runtime/kernels/map_pass.h"
#include "runtime/kernels/philox.h"
#include "runtime/kernels/ranking.h"
#include "runtime/kernels/row_work.h"
#include "runtime/kernels/window_grids.h"

namespace koila {

using GridKernel = std::variant<Gather, Blend, Spread, ScatterAdd, MaxPool, AveragePool, Unfold,
                                Fold, Uniform, MergeTopk>;

/// A matrix whose rows, or if `transposed` whose columns, are dense and `leading` elements apart.
struct Matrix {
  void* data = nullptr;
  DType dtype = DType::f32;
  bool transposed = false;
  std::int64_t leading = 1;
};

/// out = [out +] a b [+ bias], for each iteration of `batch`, whose arrays are out, a and b.
struct Product {
  Matrix out;  // never transposed
  Matrix a;
  Matrix b;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  Nest<3> batch;
  std::optional<Array> bias;  // dense, [n]
  bool accumulate = false;
};

/// Whatever the part, x and y are the forward input and output, or their gradients.
struct Convolution {
  ConvPart part = ConvPart::forward;
  Array x;
  Array weight;
  Array y;
  std::optional<Array> bias;
  SlidingWindow window;
  std::int64_t groups = 1;
  bool accumulate = false;
};

/// Memory from LibTorch's allocator for the device, which is how the budget sees it.
using Scratch = std::shared_ptr<void>;

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend(Backend&&) = delete;
  Backend& operator=(const Backend&) = delete;
  Backend& operator=(Backend&&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual Scratch allocate(std::int64_t bytes) const = 0;
  virtual void map(const MapPass& pass) const = 0;
  virtual void launch(const GridKernel& kernel, const Grid& grid) const = 0;
  virtual void softmax(const Softmax& work) const = 0;
  virtual void topk(const Topk& work) const = 0;
  virtual void multiply(const Product& product) const = 0;
  /// False, with nothing done, if it is better done as a matrix product.
  [[nodiscard]] virtual bool convolve(const Convolution& convolution) const = 0;
};

/// Unless `fast`, it is the portable backend, which uses no oneDNN and repacks no weight.
const Backend& cpu_backend(bool fast);
/// False in a build that lacks it, as the wheel does, and under KOILA_NO_ONEDNN.
bool has_onednn();

/// In the CUDA library. It works on the current device and stream.
const Backend& cuda_backend();

/// Tests call this to run the kernels of CPU tensors on another backend. Null restores the CPU's.
void substitute_cpu_backend(const Backend* backend);

}  // namespace koila
