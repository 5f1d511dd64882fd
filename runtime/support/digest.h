#pragma once

#include <cstdint>
#include <string_view>

namespace koila {

/// A number that is not negative, and that differs for different bytes unless by design. It is
/// FNV-1a, and the same on every machine.
inline std::int64_t digest(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return static_cast<std::int64_t>(hash >> 1U);
}

}  // namespace koila
