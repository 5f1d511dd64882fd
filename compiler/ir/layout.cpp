#include "compiler/ir/layout.h"

#include <algorithm>
#include <numeric>
#include <ranges>

namespace koila {
namespace {

bool takes_room(const View& view, int dim) {
  return view.shape[dim] != 1 && view.strides[dim] != 0;
}

}  // namespace

Order row_major(std::size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Order channels_last(std::size_t rank) { return with_innermost(row_major(rank), 1); }

Order with_innermost(Order order, int dim) {
  std::erase(order, dim);
  order.push_back(dim);
  return order;
}

Order inverse(const Order& order) {
  Order undone(order.size());
  for (int i = 0; i < std::ssize(order); ++i) undone[order[i]] = i;
  return undone;
}

Shape dense_strides(const Shape& shape, const Order& order) {
  Shape strides(shape.size());
  Size stride = 1;
  for (const int dim : std::views::reverse(order)) {
    strides[dim] = stride;
    stride = stride * shape[dim];
  }
  return strides;
}

bool is_dense(const View& view, const Order& order) {
  const Shape strides = dense_strides(view.shape, order);
  return std::ranges::all_of(
      order, [&](int dim) { return view.shape[dim] == 1 || view.strides[dim] == strides[dim]; });
}

Order order_of(const View& view) {
  // Any large value orders strides as all values do, since outer ones are multiples of inner ones.
  constexpr std::int64_t kAnySize = 512;
  Bindings any;
  Order order = row_major(view.shape.size());
  Order placed;
  std::vector<std::int64_t> strides(order.size());
  for (const int dim : order) {
    if (!takes_room(view, dim)) continue;
    for (const Symbol& symbol : view.strides[dim].symbols()) any.set(symbol, kAnySize);
    strides[dim] = view.strides[dim].evaluate(any);
    placed.push_back(dim);
  }
  Order sorted = placed;
  std::ranges::stable_sort(sorted, [&](int a, int b) { return strides[a] > strides[b]; });
  for (std::size_t i = 0; i < placed.size(); ++i) order[placed[i]] = sorted[i];
  return order;
}

View permuted(View view, const Order& dims) {
  const View old = view;
  for (std::size_t i = 0; i < dims.size(); ++i) {
    view.shape[i] = old.shape[dims[i]];
    view.strides[i] = old.strides[dims[i]];
  }
  return view;
}

View narrowed(View view, int dim, const Size& start, const Size& length) {
  view.offset = view.offset + start * view.strides[dim];
  view.shape[dim] = length;
  return view;
}

std::optional<View> reshaped(View view, const Shape& shape) {
  // Runs of dimensions that step evenly through memory, the innermost first.
  struct Run {
    Size size;
    Size stride;
  };
  std::vector<Run> runs;
  for (std::size_t d = view.shape.size(); d-- > 0;) {
    if (view.shape[d] == 1) continue;
    if (!runs.empty() && view.strides[d] == runs.back().size * runs.back().stride) {
      runs.back().size = runs.back().size * view.shape[d];
    } else {
      runs.push_back({view.shape[d], view.strides[d]});
    }
  }

  const bool already_dense = is_dense(view, row_major(view.shape.size())) || product(shape) == 0;
  view.shape = shape;
  view.strides = dense_strides(shape, row_major(shape.size()));
  if (already_dense) return view;
  std::size_t run = 0;
  Size filled = 1;
  for (std::size_t d = shape.size(); d-- > 0;) {
    if (shape[d] == 1) continue;
    if (run == runs.size()) return std::nullopt;
    view.strides[d] = runs[run].stride * filled;
    filled = filled * shape[d];
    if (filled == runs[run].size) {
      ++run;
      filled = 1;
    }
  }
  return run == runs.size() ? std::optional(view) : std::nullopt;
}

View with_rank(View view, std::size_t rank) {
  view.strides.insert(view.strides.begin(), rank - view.shape.size(), 0);
  view.shape.insert(view.shape.begin(), rank - view.shape.size(), 1);
  return view;
}

}  // namespace koila
