#pragma once

// Kernels that are written once for both devices. Such a kernel is a plain struct of arguments with
//
//   template <int Lanes, class... Types> void run(const Strip&) const;   the work
//   template <class Visitor> void with_types(const Visitor&) const;      which Types to run it for
//
// Its work is a grid of [outer, along, inner] items. A CPU thread takes a strip of up to `Lanes`
// inner items at a time and vectorises over them. A CUDA thread takes a strip of one.

#include <cstdint>

#include "runtime/kernels/element.h"
#include "runtime/kernels/fault.h"

namespace koila {

struct Grid {
  std::int64_t outer = 1;
  std::int64_t along = 1;
  std::int64_t inner = 1;
  std::int64_t cost = 1;  // of an item, in elements touched
  bool collides = false;  // items that differ in `along` alone may add to the same element
};

struct Strip {
  std::int64_t outer = 0;
  std::int64_t along = 0;
  std::int64_t first = 0;
  int count = 0;
  Fault* fault = nullptr;
};

/// For kernels whose grid collides. The CPU gives such items to one thread, in order, and the GPU's
/// definition is atomic.
template <class T>
KOILA_SHARED void add_to(T* target, Wide<T> value);

#ifndef KOILA_GPU
template <class T>
KOILA_SHARED void add_to(T* target, Wide<T> value) {
  *target = convert_to<T>(convert_to<Wide<T>>(*target) + value);
}
#endif

/// Reports an index outside [0, size).
KOILA_SHARED bool in_range(std::int64_t index, std::int64_t size, Fault* fault) {
  if (index >= 0 && index < size) {
    return true;
  }
  *fault = {.kind = Fault::Kind::index, .index = index, .size = size};
  return false;
}

/// Calls `visit` with a zero of some type as wide as `dtype`, for kernels that only move elements.
template <class Visitor>
void visit_width(DType dtype, const Visitor& visit) {
  switch (element_bytes(dtype)) {
    case 1:
      return visit(std::uint8_t{});
    case 2:
      return visit(std::int16_t{});
    case 4:
      return visit(float{});
    default:
      return visit(std::int64_t{});
  }
}

}  // namespace koila
