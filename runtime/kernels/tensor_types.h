#pragma once

#include <c10/core/ScalarType.h>

#include <array>
#include <cstddef>

#include "runtime/shape/dtype.h"
#include "runtime/support/fail.h"

namespace koila {

/// In the order of DType.
constexpr std::array kScalarTypes{c10::kFloat, c10::kDouble, c10::kHalf,  c10::kBFloat16,
                                  c10::kLong,  c10::kInt,    c10::kShort, c10::kChar,
                                  c10::kByte,  c10::kBool};

inline c10::ScalarType scalar_type_of(DType dtype) {
  return kScalarTypes.at(static_cast<std::size_t>(dtype));
}

inline DType dtype_of(c10::ScalarType type) {
  for (std::size_t i = 0; i < kScalarTypes.size(); ++i) {
    if (kScalarTypes.at(i) == type) {
      return static_cast<DType>(i);
    }
  }
  fail("tensors of type ", type, " are not supported");
}

/// Koila's name for a type, or LibTorch's where it has none.
inline std::string type_text(c10::ScalarType type) {
  try {
    return concat(dtype_of(type));
  } catch (const Error&) {
    return concat(type);
  }
}

}  // namespace koila
