#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <utility>

#include "runtime/io/input_file.h"

namespace koila {

/// A file with no name, for arrays whose rows cannot be read from their own file. It is made when
/// the first needs it.
class ScratchFile {
 public:
  /// With no folder, it is in the system's temporary one.
  explicit ScratchFile(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// Takes the disk space at once, and returns where it starts.
  std::int64_t reserve(std::int64_t bytes);
  void write(std::int64_t offset, std::span<const std::byte> bytes) const;
  [[nodiscard]] const std::shared_ptr<const InputFile>& file() const { return file_; }

 private:
  std::filesystem::path folder_;
  std::shared_ptr<const InputFile> file_;
  std::int64_t end_ = 0;
};

}  // namespace koila
