#include "compiler/import/compose/aten_codes.h"

#include <algorithm>
#include <array>

#include "runtime/support/fail.h"

namespace koila {
namespace {

using Code = std::pair<std::int64_t, DType>;
constexpr std::array<Code, 10> kCodes{{{0, DType::u8},
                                       {1, DType::i8},
                                       {2, DType::i16},
                                       {3, DType::i32},
                                       {4, DType::i64},
                                       {5, DType::f16},
                                       {6, DType::f32},
                                       {7, DType::f64},
                                       {11, DType::boolean},
                                       {15, DType::bf16}}};

}  // namespace

DType aten_dtype(std::int64_t code) {
  const auto* found = std::ranges::find(kCodes, code, &Code::first);
  if (found == kCodes.end()) fail("PyTorch's element type number ", code, " is not supported");
  return found->second;
}

std::int64_t aten_code(DType dtype) {
  return std::ranges::find(kCodes, dtype, &Code::second)->first;
}

}  // namespace koila
