#include "runtime/memory/host_storage.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "runtime/io/spill_file.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"
#include "runtime/support/free_memory.h"

namespace koila {
namespace {

using Owner = std::shared_ptr<const void>;

/// One fault maps the pages around it too, as far as a huge page reaches.
constexpr std::uintptr_t kFaultAroundBytes = std::uintptr_t{2} << 20U;

/// Its address is what marks a storage as mapped.
void release_mapping(void* owner) { delete static_cast<Owner*>(owner); }

}  // namespace

c10::Storage mapped_storage(std::span<std::byte> bytes, Owner owner) {
  return {c10::Storage::use_byte_size_t(), bytes.size(),
          c10::DataPtr(bytes.data(), new Owner(std::move(owner)), &release_mapping, c10::kCPU)};
}

c10::Storage file_storage(const std::filesystem::path& folder, std::int64_t bytes) {
  const auto file = std::make_shared<SpillFile>(folder, bytes);
  return mapped_storage({static_cast<std::byte*>(file->data()), static_cast<std::size_t>(bytes)},
                        file);
}

void require_host_memory(std::int64_t bytes) {
  if (const std::int64_t free = free_host_memory().bytes; bytes > free) {
    fail("cannot hold ", format_bytes(bytes), " in host memory, of which ", format_bytes(free),
         " is free. Compile with --spill DIR to use files, or use a smaller batch");
  }
}

HostBytes::HostBytes(const c10::Storage& storage)
    : bytes_(static_cast<std::byte*>(const_cast<void*>(storage.data())), storage.nbytes()),
      mapped_(storage.data_ptr().get_deleter() == &release_mapping) {}

void HostBytes::read_ahead() const {
  if (mapped_) madvise(data(), bytes_.size(), MADV_WILLNEED);
}

void HostBytes::evict(std::int64_t start, std::int64_t end) const {
  if (!mapped_ || start >= end) return;
  static const auto kPage = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const auto base = reinterpret_cast<std::uintptr_t>(data());
  const std::uintptr_t first =
      std::max((base + start) / kFaultAroundBytes * kFaultAroundBytes, base / kPage * kPage);
  const std::uintptr_t last =
      std::min((base + end + kFaultAroundBytes - 1) / kFaultAroundBytes * kFaultAroundBytes,
               base + bytes_.size());
  madvise(data() + static_cast<std::ptrdiff_t>(first - base), last - first, MADV_DONTNEED);
}

void HostBytes::visit(std::int64_t start, std::int64_t end,
                      const std::function<void(std::span<std::byte>)>& visitor) const {
  while (start < end) {
    const std::int64_t stop = mapped_ ? std::min(start + kSlab, end) : end;
    visitor(bytes_.subspan(start, stop - start));
    evict(std::exchange(start, stop), stop);
  }
}

}  // namespace koila
