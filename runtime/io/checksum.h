#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "runtime/io/input_file.h"

namespace koila {

/// XXH3 of 64 bits, which is faster than any disk. It notices accidents, and not forgery.
class Checksum {
 public:
  static constexpr std::size_t kDigits = 16;

  Checksum();
  Checksum(const Checksum&) = delete;
  Checksum& operator=(const Checksum&) = delete;
  ~Checksum();

  void add(std::span<const std::byte> bytes);
  /// The text, and a zero byte that keeps it apart from what follows.
  void add_field(std::string_view text);
  /// In hexadecimal digits.
  [[nodiscard]] std::string text() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Of a part of a file, which is read in small pieces.
std::string checksum_of(const InputFile& file, std::int64_t offset, std::int64_t bytes);

}  // namespace koila
