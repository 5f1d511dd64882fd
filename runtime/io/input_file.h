#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace koila {

/// An open regular file. Every error names it. Reads from several threads are safe.
class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);
  /// Takes over a file in `folder` that has no name, and may grow to any size.
  InputFile(std::filesystem::path folder, int descriptor);
  InputFile(InputFile&& other) noexcept;
  InputFile& operator=(InputFile&& other) noexcept;
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::int64_t size() const { return size_; }
  [[nodiscard]] int descriptor() const { return descriptor_; }

  /// Fills all of `into`, or throws.
  void read(std::int64_t offset, std::span<std::byte> into) const;
  /// For headers. The error for a file that is too short does not name it.
  [[nodiscard]] std::string text(std::int64_t offset, std::int64_t length) const;

 private:
  std::filesystem::path path_;
  int descriptor_ = -1;
  std::int64_t size_ = 0;
};

}  // namespace koila
