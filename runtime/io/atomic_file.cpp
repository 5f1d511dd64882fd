#include "runtime/io/atomic_file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <random>
#include <utility>

#include "runtime/io/checksum.h"
#include "runtime/io/distinct_files.h"
#include "runtime/support/system_error.h"

namespace koila {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kNewFileMode = 0666;  // less the umask

fs::path temporary_beside(const fs::path& target) {
  std::random_device random;
  return target.parent_path() / concat(".koila-", std::hex, random(), random(), ".tmp");
}

/// Makes a rename survive a loss of power. Some file systems cannot, which is no reason to fail.
void sync_folder(const fs::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  ::fsync(descriptor);
  ::close(descriptor);
}

}  // namespace

AtomicFile::AtomicFile(fs::path path) : path_(std::move(path)) {
  if (path_.empty()) fail("cannot write to a file with an empty name");
  struct stat old{};
  const bool exists = ::stat(path_.c_str(), &old) == 0;
  if (!path_.has_filename() || (exists && S_ISDIR(old.st_mode))) fail_to("write", path_, EISDIR);
  if (exists && !S_ISREG(old.st_mode)) {
    // O_NONBLOCK makes a pipe that nobody reads an error. Writes should wait as usual.
    descriptor_ = ::open(path_.c_str(), O_WRONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor_ < 0) fail_to("write", path_);
    ::fcntl(descriptor_, F_SETFL, 0);
    return;
  }
  target_ = resolved(path_);
  open_temporary();
  if (exists) ::fchmod(descriptor_, old.st_mode & ACCESSPERMS);
}

void AtomicFile::open_temporary() {
  // A file with no name leaves nothing behind even after SIGKILL. Naming it later needs /proc.
  if (::access("/proc/self/fd", X_OK) == 0) {
    descriptor_ =
        ::open(target_.parent_path().c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, kNewFileMode);
    if (descriptor_ >= 0) return;
  }
  temporary_ = temporary_beside(target_);
  descriptor_ = ::open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, kNewFileMode);
  if (descriptor_ < 0) fail_to("write", path_);
}

AtomicFile::~AtomicFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
  if (!temporary_.empty()) ::unlink(temporary_.c_str());
}

void AtomicFile::write(std::span<const std::byte> bytes) {
  if (checksum_ != nullptr) checksum_->add(bytes);
  while (!bytes.empty()) {
    const ssize_t count = ::write(descriptor_, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("write", path_);
    bytes = bytes.subspan(count);
    size_ += count;
  }
}

void AtomicFile::write(std::string_view text) { write(std::as_bytes(std::span(text))); }

std::string AtomicFile::checksum_of_writes(const std::function<void()>& writes) {
  checksum_ = std::make_unique<Checksum>();
  writes();
  return std::exchange(checksum_, nullptr)->text();
}

void AtomicFile::overwrite(std::int64_t offset, std::string_view text) {
  if (::pwrite(descriptor_, text.data(), text.size(), offset) != std::ssize(text))
    fail_to("write", path_);
}

void AtomicFile::commit() {
  if (target_.empty()) return;
  if (::fsync(descriptor_) != 0) fail_to("write", path_);
  if (temporary_.empty()) {
    // linkat cannot replace a file, so the way to the target leads through a temporary name.
    const fs::path name = temporary_beside(target_);
    const std::string self = concat("/proc/self/fd/", descriptor_);
    if (::linkat(AT_FDCWD, self.c_str(), AT_FDCWD, name.c_str(), AT_SYMLINK_FOLLOW) != 0) {
      fail_to("write", path_);
    }
    temporary_ = name;
  }
  if (::close(std::exchange(descriptor_, -1)) != 0) fail_to("write", path_);
  if (std::rename(temporary_.c_str(), target_.c_str()) != 0) fail_to("write", path_);
  temporary_.clear();
  sync_folder(target_.parent_path());
}

}  // namespace koila
