#include "tests/gpu/stand_in/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

namespace koila::stand_in {
namespace {

constexpr int kOpen = PROT_READ | PROT_WRITE;

struct Memory {
  std::recursive_mutex mutex;
  Blocks blocks;
  std::size_t taken = 0;
  int accesses = 0;
};

/// Never destroyed, since LibTorch frees memory as the process ends.
Memory& memory() {
  static auto* const kMemory = new Memory();
  return *kMemory;
}

void protect_blocks(int protection) {
  for (const auto& [start, bytes] : memory().blocks) mprotect(start, bytes, protection);
}

}  // namespace

bool lies_in(const Blocks& blocks, const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto next = blocks.upper_bound(byte);
  return next != blocks.begin() && byte < std::prev(next)->first + std::prev(next)->second;
}

std::unique_lock<std::recursive_mutex> lock_device() { return std::unique_lock(memory().mutex); }

bool take_memory(std::ptrdiff_t bytes) {
  const auto lock = lock_device();
  if (memory().taken + bytes > kTotalBytes) return false;
  memory().taken += bytes;
  return true;
}

std::size_t free_bytes() {
  const auto lock = lock_device();
  return kTotalBytes - memory().taken;
}

void* allocate_block(std::size_t bytes) {
  const auto lock = lock_device();
  if (!take_memory(static_cast<std::ptrdiff_t>(bytes))) return nullptr;
  void* block = mmap(nullptr, bytes, kOpen, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (block == MAP_FAILED) std::abort();
  madvise(block, bytes, MADV_HUGEPAGE);  // which are quicker to protect
  std::memset(block, 0xff, bytes);       // NaN in every floating type
  if (memory().accesses == 0) mprotect(block, bytes, PROT_NONE);
  memory().blocks[static_cast<std::byte*>(block)] = bytes;
  return block;
}

void free_block(void* block) {
  const auto lock = lock_device();
  const std::size_t bytes = memory().blocks.extract(static_cast<std::byte*>(block)).mapped();
  munmap(block, bytes);
  take_memory(-static_cast<std::ptrdiff_t>(bytes));
}

bool is_on_device(const void* address) {
  const auto lock = lock_device();
  return lies_in(memory().blocks, address);
}

Access::Access() {
  if (memory().accesses++ == 0) protect_blocks(kOpen);
}

Access::~Access() {
  if (--memory().accesses == 0) protect_blocks(PROT_NONE);
}

}  // namespace koila::stand_in
