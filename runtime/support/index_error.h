#pragma once

#include <cstdint>
#include <string>

#include "koila/error.h"

namespace koila {

/// An index was out of range. Whoever knows the data can look for it there.
class IndexError : public Error {
 public:
  IndexError(const std::string& message, std::int64_t index) : Error(message), index_(index) {}
  [[nodiscard]] std::int64_t index() const { return index_; }

 private:
  std::int64_t index_;
};

}  // namespace koila
