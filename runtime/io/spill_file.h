#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>

namespace koila {

/// A new file in `folder` that has no name. As `open` does, it returns a descriptor or -1.
int open_nameless(const std::filesystem::path& folder);
/// Takes disk space for a part of a file. Returns 0, or else the error's number.
int reserve_space(int descriptor, std::int64_t offset, std::int64_t bytes);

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
