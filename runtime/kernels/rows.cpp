// The kernels that work along the last dimension.

#include <algorithm>
#include <array>

#include "runtime/kernels/kernels.h"

namespace koila {
namespace {

DimVector with_last(DimVector sizes, std::int64_t size) {
  sizes.back() = size;
  return sizes;
}

bool has_dense_rows(const Array& array) {
  return !array.sizes.empty() &&
         (array.sizes.back() <= 1 || array.strides.back() == 1 || element_count(array.sizes) == 0);
}

template <std::size_t N>
Nest<N> rows_of(const std::array<const Array*, N>& arrays) {
  return nest_of<N>(loops_over(with_last(arrays[0]->sizes, 1), arrays));
}

RowWork row_work(const Array& x, const Array& out, const Array& indices) {
  return {.x = x.data,
          .out = out.data,
          .dtype = x.dtype,
          .length = x.sizes.back(),
          .rows = rows_of(std::array{&x, &out, &indices})};
}

/// True if `values` and `indices` can hold the best of each row of x.
bool can_rank(const Array& values, const Array& indices, const Array& x) {
  return !values.sizes.empty() && !x.sizes.empty() && x.dtype != DType::boolean &&
         values.dtype == x.dtype && indices.dtype == DType::i64 && indices.sizes == values.sizes &&
         values.sizes == with_last(x.sizes, values.sizes.back()) && is_writable(values) &&
         is_writable(indices);
}

}  // namespace

void softmax(const Backend& backend, const Array& out, const Array& x, bool zero_masked) {
  require(is_floating(x.dtype) && out.dtype == x.dtype && out.sizes == x.sizes && is_writable(out),
          "softmax cannot write ", x, " to ", out);
  require(has_dense_rows(x) && has_dense_rows(out), "softmax needs a last dimension of stride 1");
  if (element_count(x.sizes) > 0) {
    backend.softmax({row_work(x, out, out), zero_masked});
  }
}

void topk(const Backend& backend, const Array& values, const Array& indices, const Array& x,
          bool largest) {
  require(can_rank(values, indices, x) && values.sizes.back() <= x.sizes.back(),
          "topk cannot write the best of ", x, " to ", values, " and ", indices);
  require(has_dense_rows(x) && has_dense_rows(values) && has_dense_rows(indices),
          "topk needs a last dimension of stride 1");
  if (element_count(values.sizes) > 0) {
    backend.topk({row_work(x, values, indices), static_cast<std::int64_t*>(indices.data),
                  values.sizes.back(), largest});
  }
}

void merge_topk(const Backend& backend, const Array& values, const Array& indices,
                const Array& part_values, const Array& part_indices, std::int64_t seen,
                bool largest) {
  require(can_rank(values, indices, part_values) && part_indices.dtype == DType::i64 &&
              part_indices.sizes == part_values.sizes && seen >= 0,
          "merge_topk cannot merge ", part_values, " and ", part_indices, " into ", values, " and ",
          indices, " after ", seen, " entries");
  if (element_count(values.sizes) == 0) {
    return;
  }
  const std::array arrays{&values, &indices, &part_values, &part_indices};
  MergeTopk kernel{.rows = rows_of(arrays),
                   .dtype = values.dtype,
                   .size = values.sizes.back(),
                   .part_size = part_values.sizes.back(),
                   .seen = seen,
                   .largest = largest};
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    kernel.data[i] = arrays[i]->data;
    kernel.strides[i] = arrays[i]->strides.back();
  }
  backend.launch(kernel, {.outer = kernel.rows.count, .cost = 16 * kernel.size});
}

void uniform(const Backend& backend, const Array& out, const Array& seed, const Array& rows,
             const Array& columns, std::int64_t stream) {
  const auto is_counter = [](const Array& array, const DimVector& sizes) {
    return array.dtype == DType::i64 && array.sizes == sizes && is_contiguous(array);
  };
  require(out.dtype == DType::f32 && !out.sizes.empty() && is_contiguous(out) &&
              is_counter(seed, {2}) && is_counter(rows, with_last(out.sizes, 1)) &&
              is_counter(columns, {out.sizes.back()}),
          "uniform cannot fill ", out, " from the seed ", seed, ", rows ", rows, " and columns ",
          columns, ", which must all be contiguous");
  if (element_count(out.sizes) > 0) {
    const Uniform kernel{.out = static_cast<float*>(out.data),
                         .seed = static_cast<const std::int64_t*>(seed.data),
                         .rows = static_cast<const std::int64_t*>(rows.data),
                         .columns = static_cast<const std::int64_t*>(columns.data),
                         .width = out.sizes.back(),
                         .stream = stream};
    backend.launch(kernel, {.along = element_count(rows.sizes), .inner = kernel.width, .cost = 16});
  }
}

}  // namespace koila
