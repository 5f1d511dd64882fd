#include <array>

#include "runtime/kernels/kernels.h"
#include "runtime/kernels/map.h"

namespace koila {
namespace {

std::size_t checked_dim(std::string_view name, std::int64_t dim, const Array& array) {
  const std::int64_t rank = std::ssize(array.sizes);
  require(dim >= -rank && dim < rank, name, ": ", array, " has no dimension ", dim);
  return dim < 0 ? dim + rank : dim;
}

/// `dense` gives the shape of the work. The other two have its rank.
template <class Kernel>
void launch(const Backend& backend, Kernel kernel, const Array& dense, const Array& table,
            const Array& index, std::size_t dim, bool collides) {
  if (element_count(dense.sizes) == 0) {
    return;
  }
  DimVector others = dense.sizes;
  others[dim] = 1;
  const std::array arrays{&dense, &table, &index};
  Loops loops = loops_over(others, arrays);
  if (loops.empty()) {
    loops.emplace_back();
  }
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    kernel.data[i] = arrays[i]->data;
    kernel.dtypes[i] = arrays[i]->dtype;
    kernel.along[i] = arrays[i]->strides[dim];
    kernel.inner[i] = loops[0].strides[i];
  }
  kernel.outer = nest_of<3>(std::span(loops).subspan(1));
  kernel.table_size = table.sizes[dim];
  backend.launch(kernel, {.outer = kernel.outer.count,
                          .along = dense.sizes[dim],
                          .inner = loops[0].size,
                          .cost = kernel.taps,
                          .collides = collides});
}

/// Checks the arguments of take or put, and launches it.
template <class Kernel>
void launch_taps(const Backend& backend, std::string_view name, const Array& dense,
                 const Array& table, std::int64_t signed_dim, const Array& index,
                 const std::optional<Array>& weight) {
  const std::size_t dim = checked_dim(name, signed_dim, table);
  require(index.dtype == DType::i64 && index.sizes.size() == 2 && is_contiguous(index), name,
          " needs a contiguous i64 index of two dimensions, not ", index);
  require(weight ? weight->sizes == index.sizes && weight->dtype == dense.dtype &&
                       is_floating(dense.dtype) && is_contiguous(*weight)
                 : index.sizes[1] == 1,
          name, " needs one tap, or a contiguous ", dense.dtype, " weight for each of ", index);
  DimVector expected = table.sizes;
  expected[dim] = index.sizes[0];
  require(dense.sizes == expected, name, ": ", dense, " is not ", table, " indexed by ", index);
  Array broadcast{.data = index.data,
                  .dtype = DType::i64,
                  .sizes = dense.sizes,
                  .strides = DimVector(expected.size(), 0)};
  broadcast.strides[dim] = index.sizes[1];
  Kernel kernel;
  kernel.taps = index.sizes[1];
  kernel.weights = weight ? weight->data : nullptr;
  launch(backend, kernel, dense, table, broadcast, dim, std::is_same_v<Kernel, Spread>);
}

/// True if `index` is no larger than `array`, the dimension `except` aside.
bool fits_within(const Array& index, const Array& array, std::optional<std::size_t> except) {
  bool fits = index.sizes.size() == array.sizes.size();
  for (std::size_t dim = 0; fits && dim < index.sizes.size(); ++dim) {
    fits = dim == except || index.sizes[dim] <= array.sizes[dim];
  }
  return fits;
}

bool is_index(DType dtype) { return dtype == DType::i64 || dtype == DType::i32; }

}  // namespace

void take(const Backend& backend, const Array& out, const Array& x, std::int64_t dim,
          const Array& index, const std::optional<Array>& weight) {
  require(out.dtype == x.dtype && is_writable(out), "take cannot write ", x, " to ", out);
  if (weight) {
    launch_taps<Blend>(backend, "take", out, x, dim, index, weight);
  } else {
    launch_taps<Gather>(backend, "take", out, x, dim, index, weight);
  }
}

void put(const Backend& backend, const Array& out, const Array& g, std::int64_t dim,
         const Array& index, const std::optional<Array>& weight, bool accumulate) {
  require(is_floating(g.dtype) && accumulates(out.dtype, g.dtype) && is_writable(out),
          "put cannot add ", g, " to ", out);
  if (!accumulate) {
    fill(backend, out, 0);
  }
  launch_taps<Spread>(backend, "put", g, out, dim, index, weight);
}

void gather(const Backend& backend, const Array& out, const Array& x, std::int64_t dim,
            const Array& index) {
  const std::size_t axis = checked_dim("gather", dim, x);
  require(index.dtype == DType::i64 && fits_within(index, x, axis) && out.sizes == index.sizes &&
              out.dtype == x.dtype && is_writable(out),
          "gather cannot write ", x, " indexed by ", index, " to ", out);
  launch(backend, Gather{}, out, x, index, axis, /*collides=*/false);
}

void scatter_add(const Backend& backend, const Array& out, std::int64_t dim, const Array& index,
                 const Array& source) {
  const std::size_t axis = checked_dim("scatter_add", dim, out);
  require(is_index(index.dtype) && fits_within(index, out, axis) &&
              fits_within(index, source, std::nullopt) && out.dtype == source.dtype &&
              (is_floating(out.dtype) || is_index(out.dtype)) && is_writable(out),
          "scatter_add cannot add ", source, " to ", out, " indexed by ", index);
  Array used = source;
  used.sizes = index.sizes;
  launch(backend, ScatterAdd{}, used, out, index, axis, /*collides=*/true);
}

void scatter_sum(const Backend& backend, const Array& out, std::int64_t dim, const Array& index,
                 const Array& source, bool accumulate) {
  if (!accumulate) {
    fill(backend, out, 0);
  }
  scatter_add(backend, out, dim, index, source);
}

}  // namespace koila
