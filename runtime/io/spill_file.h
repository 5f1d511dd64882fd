#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

namespace koila {

/// Memory that is backed by a file with no name, so nothing is left behind however the process
/// ends. The system writes it out, and reads ahead, while kernels run.
class SpillFile {
 public:
  /// Takes all its disk space at once, so that a full disk is an Error here and not a signal later.
  SpillFile(const std::filesystem::path& folder, std::int64_t bytes);
  SpillFile(const SpillFile&) = delete;
  SpillFile& operator=(const SpillFile&) = delete;
  ~SpillFile();

  [[nodiscard]] void* data() const { return data_; }

 private:
  void* data_ = nullptr;
  std::size_t bytes_;
};

}  // namespace koila
