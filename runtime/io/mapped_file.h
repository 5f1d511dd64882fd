#pragma once

#include <cstddef>
#include <filesystem>
#include <span>

#include "runtime/io/input_file.h"

namespace koila {

/// A whole file, read-only, in the address space. Errors name the file.
class MappedFile {
 public:
  explicit MappedFile(const std::filesystem::path& path) : MappedFile(InputFile(path)) {}
  explicit MappedFile(const InputFile& file);
  MappedFile(MappedFile&& other) noexcept;
  MappedFile& operator=(MappedFile&& other) noexcept;
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;
  ~MappedFile();

  [[nodiscard]] std::span<const std::byte> bytes() const { return {data_, size_}; }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace koila
