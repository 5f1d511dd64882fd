#include "runtime/shape/dtype.h"

#include <array>

#include "runtime/support/fail.h"

namespace koila {
namespace {

struct DTypeInfo {
  std::string_view name;
  std::int64_t bytes;
};

constexpr std::array<DTypeInfo, 10> kTypes{{{"f32", 4},
                                            {"f64", 8},
                                            {"f16", 2},
                                            {"bf16", 2},
                                            {"i64", 8},
                                            {"i32", 4},
                                            {"i16", 2},
                                            {"i8", 1},
                                            {"u8", 1},
                                            {"bool", 1}}};

}  // namespace

std::int64_t element_bytes(DType dtype) { return kTypes.at(static_cast<std::size_t>(dtype)).bytes; }

bool is_floating(DType dtype) { return dtype <= DType::bf16; }

std::string_view name_of(DType dtype) { return kTypes.at(static_cast<std::size_t>(dtype)).name; }

DType parse_dtype(std::string_view name) {
  for (std::size_t i = 0; i < kTypes.size(); ++i) {
    if (kTypes[i].name == name) return static_cast<DType>(i);
  }
  fail("'", name, "' is not an element type");
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

}  // namespace koila
