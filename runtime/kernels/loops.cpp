#include "runtime/kernels/loops.h"

#include <utility>

namespace koila {
namespace {

/// Negative if `a` belongs inside `b`, positive if outside, and 0 if no array cares.
int compare(const Loop& a, const Loop& b, std::size_t arrays) {
  for (std::size_t i = 0; i < arrays; ++i) {
    if (a.strides[i] != 0 && b.strides[i] != 0 && a.strides[i] != b.strides[i]) {
      return a.strides[i] < b.strides[i] ? -1 : 1;
    }
  }
  return 0;
}

/// An insertion sort, because `compare` is not a strict weak order.
void sort_by_stride(Loops& loops, std::size_t arrays) {
  for (std::size_t next = 1; next < loops.size(); ++next) {
    std::size_t place = next;
    for (std::size_t other = next; other-- > 0;) {
      const int order = compare(loops[place], loops[other], arrays);
      if (order > 0) {
        break;
      }
      if (order < 0) {
        std::swap(loops[place], loops[other]);
        place = other;
      }
    }
  }
}

bool continues(const Loop& inner, const Loop& outer, std::size_t arrays) {
  for (std::size_t i = 0; i < arrays; ++i) {
    if (outer.strides[i] != inner.strides[i] * inner.size) {
      return false;
    }
  }
  return true;
}

}  // namespace

Loops loops_over(const DimVector& shape, std::span<const Array* const> arrays) {
  Loops loops;
  for (std::size_t dim = shape.size(); dim-- > 0;) {
    if (shape[dim] != 1) {
      Loop& loop = loops.emplace_back();
      loop.size = shape[dim];
      for (std::size_t i = 0; i < arrays.size(); ++i) {
        loop.strides[i] = arrays[i]->sizes[dim] == 1 ? 0 : arrays[i]->strides[dim];
      }
    }
  }
  sort_by_stride(loops, arrays.size());
  std::size_t joined = 0;
  for (const Loop& loop : loops) {
    if (joined > 0 && continues(loops[joined - 1], loop, arrays.size())) {
      loops[joined - 1].size *= loop.size;
    } else {
      loops[joined++] = loop;
    }
  }
  loops.resize(joined);
  require(joined <= kMaxLoops, "a tensor has ", joined,
          " dimensions that cannot be joined, and the limit is ", kMaxLoops);
  return loops;
}

}  // namespace koila
