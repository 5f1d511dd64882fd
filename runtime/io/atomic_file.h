#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

namespace koila {

class Checksum;

/// A file that appears whole or not at all. Until commit(), what was at the path stays as it was.
/// A symbolic link is followed, and a device such as /dev/null is written to, never replaced.
class AtomicFile {
 public:
  /// Fails at once if the path cannot be written, so open it before long work.
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(std::span<const std::byte> bytes);
  void write(std::string_view text);
  /// Calls `writes`, and returns the checksum of what that wrote.
  std::string checksum_of_writes(const std::function<void()>& writes);
  /// In the place of bytes that have been written. A device cannot do this.
  void overwrite(std::int64_t offset, std::string_view text);
  void commit();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  /// The folder that will hold it, or none for a device.
  [[nodiscard]] std::filesystem::path folder() const { return target_.parent_path(); }
  /// The bytes written so far.
  [[nodiscard]] std::int64_t size() const { return size_; }

 private:
  void open_temporary();

  std::filesystem::path path_;       // as the user gave it
  std::filesystem::path target_;     // with links followed; empty for a device
  std::filesystem::path temporary_;  // empty while the file has no name
  int descriptor_ = -1;
  std::int64_t size_ = 0;
  std::unique_ptr<Checksum> checksum_;
};

}  // namespace koila
