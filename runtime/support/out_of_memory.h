#pragma once

#include <new>

namespace koila {

/// The budget or the device refused an allocation. The step that meets it starts again, smaller.
class OutOfMemory : public std::bad_alloc {
 public:
  [[nodiscard]] const char* what() const noexcept override { return "Koila is out of memory"; }
};

}  // namespace koila
