#include "runtime/io/tensor_entry.h"

#include <algorithm>
#include <bit>

#include "runtime/support/fail.h"

namespace koila {

static_assert(std::endian::native == std::endian::little,
              "tensors are copied to and from files as they are");

std::int64_t checked_bytes(const std::string& name, std::int64_t element_bytes,
                           const std::vector<std::int64_t>& shape) {
  if (shape.size() > kMaxFileRank) {
    fail("'", name, "' has ", shape.size(), " dimensions, and the limit is ", kMaxFileRank);
  }
  std::int64_t bytes = element_bytes;
  for (const std::int64_t size : shape) {
    if (size < 0) fail("'", name, "' has the negative size ", size);
    if (size > 0 && __builtin_mul_overflow(bytes, size, &bytes)) {
      fail("the shape of '", name, "' overflows 64 bits");
    }
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

}  // namespace koila
