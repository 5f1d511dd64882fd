#include "runtime/io/spill_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <string>

#include "runtime/support/bytes_text.h"
#include "runtime/support/system_error.h"

namespace koila {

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
  return posix_fallocate(descriptor, offset, std::max<std::int64_t>(bytes, 1));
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
}

SpillFile::~SpillFile() { munmap(data_, bytes_); }

}  // namespace koila
