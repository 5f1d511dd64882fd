#include "runtime/memory/file_allocations.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "koila/error.h"
#include "runtime/io/spill_file.h"
#include "runtime/memory/pool.h"

namespace koila {

struct FileBlock {
  std::size_t bytes = 0;
  std::unique_ptr<SpillFile> file;
};

namespace {

constexpr std::size_t kLeastBlockInFile = std::size_t{16} << 10U;
/// A new file's pages are slow to touch, so the last few temporaries' are used again.
constexpr std::size_t kMostIdleFiles = 8;

struct BlocksInFiles {
  std::mutex mutex;
  std::unordered_map<void*, FileBlock> blocks;
};

BlocksInFiles& blocks_in_files() {
  // Never destroyed, since a static tensor may be freed after any other static.
  static BlocksInFiles& all = *new BlocksInFiles();
  return all;
}

}  // namespace

struct FileAllocations::Files {
  std::filesystem::path folder;
  std::unordered_multimap<std::size_t, std::unique_ptr<SpillFile>> reserved;
  std::deque<FileBlock> idle;

  static std::vector<std::weak_ptr<Files>>& of_thread() {
    thread_local std::vector<std::weak_ptr<Files>> scopes;
    return scopes;
  }

  static std::shared_ptr<Files> current() {
    auto& scopes = of_thread();
    while (!scopes.empty() && scopes.back().expired()) scopes.pop_back();
    return scopes.empty() ? nullptr : scopes.back().lock();
  }

  std::unique_ptr<SpillFile> take(std::size_t bytes) try {
    if (const auto found = std::ranges::find(idle, bytes, &FileBlock::bytes); found != idle.end()) {
      std::unique_ptr<SpillFile> file = std::move(found->file);
      idle.erase(found);
      return file;
    }
    if (auto node = reserved.extract(bytes)) return std::move(node.mapped());
    return std::make_unique<SpillFile>(folder, static_cast<std::int64_t>(bytes));
  } catch (const Error&) {
    return nullptr;
  }
};

FileAllocations::FileAllocations(std::filesystem::path folder,
                                 std::span<const std::int64_t> reserved)
    : files_(std::make_shared<Files>(Files{std::move(folder)})) {
  for (const std::int64_t bytes : reserved) {
    if (std::cmp_less(bytes, kLeastBlockInFile)) continue;
    files_->reserved.emplace(bytes, std::make_unique<SpillFile>(files_->folder, bytes));
  }
  make_host_pool();  // which installs the allocator that asks here
  Files::of_thread().push_back(files_);
}

void* allocate_in_file(std::size_t bytes) {
  const auto files = bytes < kLeastBlockInFile ? nullptr : FileAllocations::Files::current();
  FileBlock block{bytes, files ? files->take(bytes) : nullptr};
  if (!block.file) return nullptr;
  void* data = block.file->data();
  const std::scoped_lock lock(blocks_in_files().mutex);
  blocks_in_files().blocks.emplace(data, std::move(block));
  return data;
}

bool lies_in_file(void* data) {
  const std::scoped_lock lock(blocks_in_files().mutex);
  return blocks_in_files().blocks.contains(data);
}

bool free_in_file(void* data) {
  std::unique_lock lock(blocks_in_files().mutex);
  auto node = blocks_in_files().blocks.extract(data);
  lock.unlock();
  if (node.empty()) return false;
  if (const auto files = FileAllocations::Files::current()) {
    files->idle.push_front(std::move(node.mapped()));
    if (files->idle.size() > kMostIdleFiles) files->idle.pop_back();
  }
  return true;
}

}  // namespace koila
