#include <algorithm>
#include <array>

#include "runtime/kernels/kernels.h"
#include "runtime/kernels/map.h"

namespace koila {
namespace {

std::int64_t rows(const Array& array) { return array.sizes[array.sizes.size() - 2]; }
std::int64_t columns(const Array& array) { return array.sizes.back(); }

/// The distance between rows, if they are dense and apart. A size of 1 has no stride to speak of.
std::optional<std::int64_t> row_distance(const Array& array) {
  const std::int64_t distance =
      rows(array) == 1 ? columns(array) : array.strides[array.sizes.size() - 2];
  if ((columns(array) == 1 || array.strides.back() == 1) && distance >= columns(array)) {
    return distance;
  }
  return std::nullopt;
}

Matrix matrix_of(const Array& array) {
  if (const auto distance = row_distance(array)) {
    return {.data = array.data, .dtype = array.dtype, .leading = *distance};
  }
  if (const auto distance = row_distance(transposed(array))) {
    return {.data = array.data, .dtype = array.dtype, .transposed = true, .leading = *distance};
  }
  fail("matmul needs dense rows or columns that do not overlap, which ", array, " lacks");
}

void check(const Array& out, const Array& a, const Array& b, const std::optional<Array>& bias) {
  const std::size_t rank = out.sizes.size();
  bool fits = rank >= 2 && a.sizes.size() == rank && b.sizes.size() == rank &&
              rows(a) == rows(out) && columns(b) == columns(out) && columns(a) == rows(b);
  for (std::size_t dim = 0; fits && dim + 2 < rank; ++dim) {
    fits = (a.sizes[dim] == out.sizes[dim] || a.sizes[dim] == 1) &&
           (b.sizes[dim] == out.sizes[dim] || b.sizes[dim] == 1);
  }
  require(fits && is_floating(a.dtype) && a.dtype == b.dtype && accumulates(out.dtype, a.dtype) &&
              is_writable(out),
          "matmul cannot multiply ", a, " by ", b, " into ", out);
  if (bias) {
    require(bias->sizes == DimVector{columns(out)} && accumulates(bias->dtype, a.dtype) &&
                is_contiguous(*bias),
            "matmul cannot add the bias ", *bias, " to ", out);
  }
}

/// Gives `out` its bias, or zeros, for a product to be added to.
void prepare(const Backend& backend, const Array& out, const std::optional<Array>& bias,
             bool accumulate) {
  if (bias) {
    DimVector sizes(out.sizes.size(), 1);
    sizes.back() = columns(out);
    copy(backend, out, contiguous_array(bias->data, bias->dtype, sizes),
         accumulate ? Sink::sum_into : Sink::assign);
  } else if (!accumulate) {
    fill(backend, out, 0);
  }
}

Product product_of(const Array& out, const Array& a, const Array& b) {
  Product product{.out = matrix_of(out),
                  .a = matrix_of(a),
                  .b = matrix_of(b),
                  .m = rows(out),
                  .n = columns(out),
                  .k = columns(a)};
  DimVector batch = out.sizes;
  std::fill(batch.end() - 2, batch.end(), 1);
  product.batch = nest_of<3>(loops_over(batch, std::array{&out, &a, &b}));
  return product;
}

/// Calls `multiply` with a group's matrix in `stack`, and with a run of its rows in `a` and in `b`.
template <class Multiply>
void for_each_run(const Array& stack, const Array& a, const Array& b,
                  std::span<const std::int64_t> groups, const Multiply& multiply) {
  const std::int64_t count = std::ssize(groups);
  require(stack.sizes.size() == 3 && a.sizes.size() == 2 && b.sizes.size() == 2 &&
              rows(a) == count && rows(b) == count,
          "a grouped product of ", count, " rows cannot take ", stack, ", ", a, " and ", b);
  for (std::int64_t start = 0, end = 0; start < count; start = end) {
    const std::int64_t group = groups[start];
    while (end < count && groups[end] == group) ++end;
    if (group < 0 || group >= stack.sizes[0]) continue;
    Array matrix = narrow(stack, 0, group, 1);
    matrix.sizes.erase(matrix.sizes.begin());
    matrix.strides.erase(matrix.strides.begin());
    multiply(matrix, narrow(a, 0, start, end - start), narrow(b, 0, start, end - start));
  }
}

}  // namespace

void grouped_matmul(const Backend& backend, const Array& out, const Array& a, const Array& b,
                    std::span<const std::int64_t> groups, bool accumulate) {
  prepare(backend, out, {}, accumulate);
  for_each_run(b, a, out, groups, [&](const Array& matrix, const Array& from, const Array& to) {
    matmul(backend, to, from, matrix, {}, accumulate);
  });
}

void grouped_outer(const Backend& backend, const Array& out, const Array& a, const Array& b,
                   std::span<const std::int64_t> groups, bool accumulate) {
  prepare(backend, out, {}, accumulate);
  for_each_run(out, a, b, groups, [&](const Array& total, const Array& left, const Array& right) {
    matmul(backend, total, transposed(left), right, {}, /*accumulate=*/true);
  });
}

void matmul(const Backend& backend, const Array& out, const Array& a, const Array& b,
            const std::optional<Array>& bias, bool accumulate) {
  check(out, a, b, bias);
  if (element_count(out.sizes) == 0) {
    return;
  }
  if (columns(a) == 0) {
    prepare(backend, out, bias, accumulate);
    return;
  }
  const bool flip = matrix_of(out).transposed;
  Product product =
      flip ? product_of(transposed(out), transposed(b), transposed(a)) : product_of(out, a, b);
  product.accumulate = accumulate;
  if (bias && flip) {
    prepare(backend, out, bias, accumulate);
    product.accumulate = true;
  } else {
    product.bias = bias;
  }
  backend.multiply(product);
}

}  // namespace koila
