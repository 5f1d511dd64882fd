#pragma once

// Host memory outside the budget, which may be a view of a file.

#include <c10/core/Storage.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>

namespace koila {

/// Part of a mapped file, which `owner` keeps mapped. Its pages can be dropped with no loss.
c10::Storage mapped_storage(std::span<std::byte> bytes, std::shared_ptr<const void> owner);
/// A SpillFile.
c10::Storage file_storage(const std::filesystem::path& folder, std::int64_t bytes);

/// Throws Error unless the host has this much memory free.
void require_host_memory(std::int64_t bytes);

/// A storage's bytes, for one that lives longer than this.
class HostBytes {
 public:
  explicit HostBytes(const c10::Storage& storage);

  /// Whoever goes through a mapped file evicts it after so many bytes, and so holds no more of it.
  static constexpr std::int64_t kSlab = std::int64_t{1} << 20U;

  [[nodiscard]] std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] bool is_mapped() const { return mapped_; }
  /// Has the system read a mapped file, and does not wait.
  void read_ahead() const;
  void evict() const { evict(0, std::ssize(bytes_)); }
  /// Takes a mapped file's pages in this range, and near it, out of the process. Their contents
  /// stay. It leaves other memory alone.
  void evict(std::int64_t start, std::int64_t end) const;
  /// Visits a range in order, a slab at a time, and evicts each.
  void visit(std::int64_t start, std::int64_t end,
             const std::function<void(std::span<std::byte>)>& visitor) const;

 private:
  std::span<std::byte> bytes_;
  bool mapped_;
};

}  // namespace koila
