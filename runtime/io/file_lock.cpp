#include "runtime/io/file_lock.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/io/distinct_files.h"
#include "runtime/support/system_error.h"

namespace koila {
namespace {

namespace fs = std::filesystem;

constexpr mode_t kLockFileMode = 0666;  // less the umask

bool is_at(int descriptor, const fs::path& path) {
  struct stat opened{};
  struct stat named{};
  return ::fstat(descriptor, &opened) == 0 && ::stat(path.c_str(), &named) == 0 &&
         opened.st_dev == named.st_dev && opened.st_ino == named.st_ino;
}

}  // namespace

FileLock::FileLock(const fs::path& path, Writes writes) {
  if (path.empty()) fail("cannot write to a file with an empty name");
  if (is_stream(path)) return;
  fs::path locked = resolved(path);
  if (writes == Writes::replacing)
    sidecar_ = locked.replace_filename("." + locked.filename().string() + ".lock");
  // The last holder removes the sidecar, which may happen between open and flock.
  for (;;) {
    descriptor_ = ::open(locked.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, kLockFileMode);
    if (descriptor_ < 0) fail_to("write", errno == ENOENT ? path : locked);
    const int code = ::flock(descriptor_, LOCK_EX | LOCK_NB) == 0 ? 0 : errno;
    // Some network file systems have no locks, which must not keep their users from training.
    if (code == ENOSYS || code == EOPNOTSUPP || code == ENOLCK) return;
    if (code == 0 && is_at(descriptor_, locked)) return;
    ::close(descriptor_);
    if (code == EWOULDBLOCK)
      fail(path.string(), " is in use by another run. Wait for that to end, or name another file");
    if (code != 0) fail_to("lock", path, code);
  }
}

FileLock::~FileLock() {
  if (descriptor_ < 0) return;
  // A file of that name that holds something is the user's.
  if (!sidecar_.empty() && ::lseek(descriptor_, 0, SEEK_END) == 0) ::unlink(sidecar_.c_str());
  ::close(descriptor_);
}

}  // namespace koila
