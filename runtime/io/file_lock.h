#pragma once

#include <cstdint>
#include <filesystem>

namespace koila {

/// Keeps other processes from an output for as long as it lives. The kernel holds it, so it ends
/// with its process, however that ends. A device or pipe is not locked.
class FileLock {
 public:
  enum class Writes : std::uint8_t {
    in_place,   // the file itself is locked, and made if it is missing
    replacing,  // each write gives a new file, so the lock is on ".NAME.lock" beside it
  };

  /// Throws Error if another process has it.
  FileLock(const std::filesystem::path& path, Writes writes);
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;
  ~FileLock();

 private:
  std::filesystem::path sidecar_;
  int descriptor_ = -1;
};

}  // namespace koila
