#pragma once

// The stand-in's memory. It is the host's, but to touch it outside a kernel or a copy crashes.

#include <cstddef>
#include <map>
#include <mutex>

namespace koila::stand_in {

constexpr std::size_t kTotalBytes = std::size_t{24} << 30U;

/// Lengths by their first bytes.
using Blocks = std::map<std::byte*, std::size_t, std::less<>>;
bool lies_in(const Blocks& blocks, const void* address);

/// The one lock, which every function of the stand-in takes.
std::unique_lock<std::recursive_mutex> lock_device();

/// Takes from the device's total, or with a negative number gives back. False if it is full.
bool take_memory(std::ptrdiff_t bytes);
std::size_t free_bytes();

/// A block that holds rubbish. Null if the device is full.
void* allocate_block(std::size_t bytes);
void free_block(void* block);
bool is_on_device(const void* address);

/// While one lives, the blocks can be touched.
class Access {
 public:
  Access();
  Access(const Access&) = delete;
  Access& operator=(const Access&) = delete;
  ~Access();

 private:
  std::unique_lock<std::recursive_mutex> lock_ = lock_device();
};

}  // namespace koila::stand_in
