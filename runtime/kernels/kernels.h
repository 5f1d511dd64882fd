#pragma once

// The koila:: kernels but map, on arrays. Each writes into its leading arguments, checks all of
// them, and takes empty ones. Those with ATen's names compute what ATen's do, and 16 bits are
// computed in float32.

#include <cstdint>
#include <optional>
#include <span>

#include "runtime/kernels/backend.h"

namespace koila {

void matmul(const Backend& backend, const Array& out, const Array& a, const Array& b,
            const std::optional<Array>& bias, bool accumulate);

/// Products for a mixture of experts, one for each run of equal `groups`. Those are on the host,
/// and have a number for each row of `a`. A row whose number is no group's counts as zeros. out[m]
/// = a[m] b[groups[m]]
void grouped_matmul(const Backend& backend, const Array& out, const Array& a, const Array& b,
                    std::span<const std::int64_t> groups, bool accumulate);
/// out[g] is the sum of the outer products of a[m] and b[m], over the rows m of group g.
void grouped_outer(const Backend& backend, const Array& out, const Array& a, const Array& b,
                   std::span<const std::int64_t> groups, bool accumulate);

/// Fills in the window from `options`, whose kernel is ignored.
void convolve(const Backend& backend, Convolution convolution, WindowOptions options);

/// Weighted sums of x's slices, as in embeddings and resizing. `put` is the transpose. It and
/// scatter_add round after each addition if their output has 16 bits.
void take(const Backend& backend, const Array& out, const Array& x, std::int64_t dim,
          const Array& index, const std::optional<Array>& weight);
void put(const Backend& backend, const Array& out, const Array& g, std::int64_t dim,
         const Array& index, const std::optional<Array>& weight, bool accumulate);
void gather(const Backend& backend, const Array& out, const Array& x, std::int64_t dim,
            const Array& index);
void scatter_add(const Backend& backend, const Array& out, std::int64_t dim, const Array& index,
                 const Array& source);
/// The same, to zeros unless it is to `accumulate`.
void scatter_sum(const Backend& backend, const Array& out, std::int64_t dim, const Array& index,
                 const Array& source, bool accumulate);

/// The mean and the biased variance, in two passes. Parts merge by Chan's formula.
void moments(const Backend& backend, const Array& mean, const Array& variance, const Array& x);
void merge_moments(const Backend& backend, const Array& mean, const Array& variance,
                   const Array& part_mean, const Array& part_variance, std::int64_t seen,
                   std::int64_t added);

void softmax(const Backend& backend, const Array& out, const Array& x, bool zero_masked);
/// Sorted. Ties go to the lower index, and NaN is largest.
void topk(const Backend& backend, const Array& values, const Array& indices, const Array& x,
          bool largest);
void merge_topk(const Backend& backend, const Array& values, const Array& indices,
                const Array& part_values, const Array& part_indices, std::int64_t seen,
                bool largest);
/// Philox4x32-10 of the seed, the step, the stream, the row and the column.
void uniform(const Backend& backend, const Array& out, const Array& seed, const Array& rows,
             const Array& columns, std::int64_t stream);

void max_pool(const Backend& backend, const Array& out, const Array& indices, const Array& x,
              const WindowOptions& options);
void max_pool_grad(const Backend& backend, const Array& dx, const Array& dy, const Array& indices);
/// With `gradient`, x is written from y. The dilation in `options` is ignored.
void avg_pool(const Backend& backend, const Array& x, const Array& y, WindowOptions options,
              bool count_padding, bool gradient);

}  // namespace koila
