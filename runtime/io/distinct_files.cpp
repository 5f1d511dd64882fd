#include "runtime/io/distinct_files.h"

#include <utility>

#include "runtime/support/system_error.h"

namespace koila {
namespace {

namespace fs = std::filesystem;

thread_local OpenedFiles* innermost = nullptr;

/// By device and inode, which sees through hard links and mounts. A file that does not exist yet
/// is known by its folder and its name.
bool is_same(const fs::path& a, const fs::path& b) {
  std::error_code absent;
  return a == b || fs::equivalent(a, b, absent) ||
         (a.filename() == b.filename() && fs::equivalent(a.parent_path(), b.parent_path(), absent));
}

}  // namespace

fs::path resolved(const fs::path& path) {
  constexpr int kMostLinks = 40;  // as in Linux
  std::error_code error;
  fs::path target = fs::absolute(path, error);
  for (int links = 0; !error && links < kMostLinks; ++links) {
    target = fs::weakly_canonical(target, error);
    if (error) break;
    std::error_code no_link;
    const fs::path next = fs::read_symlink(target, no_link);
    if (no_link) return target;
    target = target.parent_path() / next;
  }
  fail_to("follow", path, error ? error.value() : ELOOP);
}

bool is_stream(const fs::path& path) {
  std::error_code absent;
  return fs::is_other(path, absent);
}

void check_distinct(std::string_view option, const fs::path& output,
                    const std::vector<fs::path>& others) {
  if (output.empty() || is_stream(output)) return;
  const fs::path target = resolved(output);
  for (const fs::path& other : others) {
    if (other.empty() || is_stream(other) || !is_same(target, resolved(other))) continue;
    fail(option, " ", output.string(), " would overwrite ", other.string(),
         ", which this command uses too. Name another file");
  }
}

OpenedFiles::OpenedFiles() : outer_(std::exchange(innermost, this)) {}

OpenedFiles::~OpenedFiles() { innermost = outer_; }

void OpenedFiles::note(const fs::path& path) {
  for (OpenedFiles* list = innermost; list != nullptr; list = list->outer_) {
    if (list->known_.insert(path).second) list->paths_.push_back(path);
  }
}

}  // namespace koila
