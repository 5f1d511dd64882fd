#include "runtime/io/input_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <utility>

#include "runtime/io/distinct_files.h"
#include "runtime/support/system_error.h"

namespace koila {

InputFile::InputFile(std::filesystem::path path)
    // Without O_NONBLOCK, opening a pipe that nobody writes would wait for ever.
    : path_(std::move(path)),
      descriptor_(::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (descriptor_ < 0) fail_to("open", path_);
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    fail(path_.string(),
         S_ISDIR(status.st_mode) ? " is a folder, not a file" : " is not a regular file");
  }
  size_ = status.st_size;
  OpenedFiles::note(path_);
}

InputFile::InputFile(std::filesystem::path folder, int descriptor)
    : path_(std::move(folder)), descriptor_(descriptor), size_(INT64_MAX) {}

InputFile::InputFile(InputFile&& other) noexcept { *this = std::move(other); }

InputFile& InputFile::operator=(InputFile&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(descriptor_, other.descriptor_);
  std::swap(size_, other.size_);
  return *this;
}

InputFile::~InputFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void InputFile::read(std::int64_t offset, std::span<std::byte> into) const {
  while (!into.empty()) {
    const ssize_t count = ::pread(descriptor_, into.data(), into.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("read", path_);
    if (count == 0) fail(path_.string(), " is cut short: it has no byte ", offset);
    into = into.subspan(count);
    offset += count;
  }
}

std::string InputFile::text(std::int64_t offset, std::int64_t length) const {
  if (length > size_ - offset) fail("it is cut short");
  std::string text(length, ' ');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

}  // namespace koila
