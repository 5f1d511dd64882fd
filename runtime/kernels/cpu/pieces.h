#pragma once

// How the CPU kernels cut a size into pieces.

#include <cstdint>

namespace koila::cpu {

/// How many pieces cover `size`. The last may be short.
inline std::int64_t pieces(std::int64_t size, std::int64_t piece) {
  return (size + piece - 1) / piece;
}

inline std::int64_t round_up(std::int64_t size, std::int64_t unit) {
  return pieces(size, unit) * unit;
}

/// The size of each of `count` even pieces, as a multiple of `unit`.
inline std::int64_t piece_size(std::int64_t size, std::int64_t count, std::int64_t unit) {
  return round_up(pieces(size, count), unit);
}

}  // namespace koila::cpu
