#pragma once

// How a tensor lies in memory.

#include <optional>
#include <vector>

#include "runtime/plan/plan.h"

namespace koila {

/// Dimensions from the outermost in memory to the innermost.
using Order = std::vector<int>;

Order row_major(std::size_t rank);
Order channels_last(std::size_t rank);
/// `order` with `dim` moved innermost.
Order with_innermost(Order order, int dim);
/// The permutation that undoes this one.
Order inverse(const Order& order);

Shape dense_strides(const Shape& shape, const Order& order);
/// True if the view has no gaps and this order, whatever the symbols are.
bool is_dense(const View& view, const Order& order);
/// Sorts by stride. Dimensions that are broadcast or of size 1 stay where they are.
Order order_of(const View& view);

View permuted(View view, const Order& dims);
View narrowed(View view, int dim, const Size& start, const Size& length);
/// The same elements with another shape, if that needs no copy.
std::optional<View> reshaped(View view, const Shape& shape);
/// Adds leading dimensions of size 1.
View with_rank(View view, std::size_t rank);

}  // namespace koila
