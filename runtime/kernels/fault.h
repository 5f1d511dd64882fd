#pragma once

#include <cstdint>
#include <string>

#include "koila/error.h"

namespace koila {

/// Bad data that a kernel met. The kernel skips that element and goes on, and the host raises it.
struct Fault {
  enum class Kind : std::uint8_t { none, index, division };
  Kind kind = Kind::none;
  std::int64_t index = 0;
  std::int64_t size = 0;
};

/// An index was out of range. Whoever knows the data can look for it there.
class IndexError : public Error {
 public:
  IndexError(const std::string& message, std::int64_t index) : Error(message), index_(index) {}
  [[nodiscard]] std::int64_t index() const { return index_; }

 private:
  std::int64_t index_;
};

/// Throws Error, unless the kind is `none`.
void raise_fault(const Fault& fault);

}  // namespace koila
