#pragma once

// LibTorch's numbers for element types.

#include <cstdint>

#include "runtime/shape/dtype.h"

namespace koila {

/// From c10::ScalarType. Throws Error for a type that Koila lacks.
DType aten_dtype(std::int64_t code);
std::int64_t aten_code(DType dtype);

}  // namespace koila
