#include "runtime/io/spill_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>

#include "runtime/support/bytes_text.h"
#include "runtime/support/system_error.h"

namespace koila {
namespace {

/// To free a file's blocks, the system may wait for the disk. So that happens beside the caller.
constexpr std::size_t kLeastFreedAside = std::size_t{1} << 20U;
constexpr int kMostWaitsForSpace = 3000;

std::atomic<int>& files_being_freed() {
  static std::atomic<int> count = 0;
  return count;
}

}  // namespace

int open_nameless(const std::filesystem::path& folder) {
  int descriptor = open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, S_IRUSR | S_IWUSR);
  if (descriptor >= 0 || errno != EOPNOTSUPP) return descriptor;
  std::string name = (folder / ".koila-XXXXXX").string();
  descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor >= 0) unlink(name.c_str());
  return descriptor;
}

int reserve_space(int descriptor, std::int64_t offset, std::int64_t bytes) {
  // Going past this limit would raise a signal.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0 &&
                      static_cast<rlim_t>(offset) + bytes > limit.rlim_cur) {
    return EFBIG;
  }
  // The wait has an end, since a forked process has the count and not the threads.
  for (int waits = 0;; ++waits) {
    const bool is_last = files_being_freed() == 0 || waits == kMostWaitsForSpace;
    const int error = posix_fallocate(descriptor, offset, std::max<std::int64_t>(bytes, 1));
    if ((error != ENOSPC && error != EDQUOT) || is_last) return error;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

SpillFile::SpillFile(const std::filesystem::path& folder, std::int64_t bytes)
    : bytes_(static_cast<std::size_t>(std::max<std::int64_t>(bytes, 1))) {
  const std::string verb = concat("spill ", format_bytes(bytes), " to");
  const int descriptor = open_nameless(folder);
  if (descriptor < 0) fail_to(verb, folder);
  int error = reserve_space(descriptor, 0, bytes);
  if (error == 0) {
    data_ = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (data_ == MAP_FAILED) error = errno;
  }
  close(descriptor);
  if (error != 0) fail_to(verb, folder, error);
  // With small pages, each first write to one has the file system go over all its neighbours.
  madvise(data_, bytes_, MADV_HUGEPAGE);
}

SpillFile::~SpillFile() {
  const auto unmap = [data = data_, bytes = bytes_] {
    munmap(data, bytes);
    --files_being_freed();
  };
  ++files_being_freed();
  try {
    bytes_ < kLeastFreedAside ? unmap() : std::thread(unmap).detach();
  } catch (const std::exception&) {
    unmap();
  }
}

}  // namespace koila
