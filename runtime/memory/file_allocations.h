#pragma once

// An optimiser makes its state and its temporaries as it likes. To keep them out of memory, Koila
// gives LibTorch's CPU allocator files to hand out while the optimiser runs.

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>

namespace koila {

/// While one is this thread's newest, its large CPU tensors outside a step lie in spill files. They
/// may outlive it, and any thread may destroy it.
class FileAllocations {
 public:
  /// Takes the disk space for blocks of these sizes now, and throws Error if there is none. Other
  /// blocks that the disk has no room for come from memory, so that no update stops halfway.
  FileAllocations(std::filesystem::path folder, std::span<const std::int64_t> reserved);
  FileAllocations(const FileAllocations&) = delete;
  FileAllocations& operator=(const FileAllocations&) = delete;
  ~FileAllocations() = default;

  struct Files;

 private:
  std::shared_ptr<Files> files_;
};

/// For the allocator. Null if this block is not to lie in a file.
void* allocate_in_file(std::size_t bytes);
bool lies_in_file(void* data);
/// False if it does not.
bool free_in_file(void* data);

}  // namespace koila
