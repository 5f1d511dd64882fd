// Chooses the form of a matrix product, and has those of last resort.

#include <algorithm>

#include "runtime/cost/scratch_limits.h"
#include "runtime/kernels/cpu/forms.h"
#include "runtime/kernels/cpu/host.h"
#include "runtime/kernels/kernels.h"
#include "runtime/kernels/map.h"

namespace koila::cpu {
namespace {

Array array_of(const Matrix& matrix, std::int64_t offset, std::int64_t rows, std::int64_t columns) {
  return {
      .data = advance(matrix.data, matrix.dtype, offset),
      .dtype = matrix.dtype,
      .sizes = {rows, columns},
      .strides = matrix.transposed ? DimVector{1, matrix.leading} : DimVector{matrix.leading, 1}};
}

Array block_of(const Array& array, std::int64_t row, std::int64_t column) {
  return narrow(narrow(array, 0, row, std::min(kWidenedBlock, array.sizes[0] - row)), 1, column,
                std::min(kWidenedBlock, array.sizes[1] - column));
}

/// Multiplies 16-bit matrices in float32, a block at a time.
void multiply_widened(const Backend& backend, const Array& out, const Array& a, const Array& b,
                      const std::optional<Array>& bias, bool accumulate) {
  const auto room = [](const Array& array) { return element_count(block_of(array, 0, 0).sizes); };
  const Scratch scratch = allocate(4 * (room(out) + room(a) + room(b)));
  const auto widened = [&](const Array& block, std::int64_t offset) {
    Array wide =
        contiguous_array(advance(scratch.get(), DType::f32, offset), DType::f32, block.sizes);
    if (block.strides[1] != 1) {
      wide.strides = {1, block.sizes[0]};
    }
    copy(backend, wide, block);
    return wide;
  };
  for (std::int64_t row = 0; row < out.sizes[0]; row += kWidenedBlock) {
    for (std::int64_t column = 0; column < out.sizes[1]; column += kWidenedBlock) {
      const Array target = block_of(out, row, column);
      const Array sums = contiguous_array(scratch.get(), DType::f32, target.sizes);
      accumulate ? copy(backend, sums, target) : fill(backend, sums, 0);
      if (bias) {
        copy(backend, sums, block_of(*bias, 0, column), Sink::sum_into);
      }
      for (std::int64_t depth = 0; depth < a.sizes[1]; depth += kWidenedBlock) {
        matmul(backend, sums, widened(block_of(a, row, depth), room(out)),
               widened(block_of(b, depth, column), room(out) + room(a)), std::nullopt, true);
      }
      copy(backend, target, sums);
    }
  }
}

void multiply_one(const Backend& backend, const Product& product, std::int64_t item) {
  const auto offsets = offsets_at(product.batch, item);
  const Array out = array_of(product.out, offsets[0], product.m, product.n);
  const Array a = array_of(product.a, offsets[1], product.m, product.k);
  const Array b = array_of(product.b, offsets[2], product.k, product.n);
  std::optional<Array> bias;
  if (product.bias) {
    bias = contiguous_array(product.bias->data, product.bias->dtype, {1, product.n});
  }
  if (element_bytes(a.dtype) == 2) {
    multiply_widened(backend, out, a, b, bias, product.accumulate);
    return;
  }
  if (bias) {
    copy(backend, out, *bias, product.accumulate ? Sink::sum_into : Sink::assign);
  }
  aten_multiply(out, a, b, product.accumulate || bias);
}

}  // namespace

int product_threads(const Product& product) {
  const std::int64_t work = product.batch.count * product.m * product.n * product.k;
  return static_cast<int>(std::clamp<std::int64_t>(work / kProductGrain, 1, thread_count()));
}

int batch_shares(const Product& product) {
  const int threads = product_threads(product);
  const bool balanced = product.batch.count % threads == 0 || product.batch.count >= 4 * threads;
  return balanced ? threads : 1;
}

void multiply(const Product& product, bool fast) {
  if (float_multiply(product) || (fast && has_onednn() && onednn_multiply(product))) {
    return;
  }
  // Only the calling thread may take scratch, which widening needs.
  share_out(product.batch.count, element_bytes(product.a.dtype) == 2 ? 1 : batch_shares(product),
            [&](int, std::int64_t begin, std::int64_t end) {
              for (std::int64_t item = begin; item < end; ++item) {
                multiply_one(cpu_backend(fast), product, item);
              }
            });
}

}  // namespace koila::cpu
