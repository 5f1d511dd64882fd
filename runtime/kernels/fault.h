#pragma once

#include <cstdint>

namespace koila {

/// Bad data that a kernel met. The kernel skips that element and goes on, and the host raises it.
struct Fault {
  enum class Kind : std::uint8_t { none, index, division };
  Kind kind = Kind::none;
  std::int64_t index = 0;
  std::int64_t size = 0;
};

/// Throws Error, unless the kind is `none`.
void raise_fault(const Fault& fault);

}  // namespace koila
