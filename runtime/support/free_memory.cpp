#include "runtime/support/free_memory.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <sstream>
#include <string_view>
#include <vector>

#include "runtime/support/fail.h"

namespace koila {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t kKiB = 1024;
// A new thread maps an 8 MiB stack and a 64 MiB malloc arena, both nearly untouched.
constexpr std::int64_t kStackBytes = 8 * kKiB * kKiB;
constexpr std::int64_t kArenaBytes = 64 * kKiB * kKiB;

/// The parts of a file between separators. A missing file has none.
std::vector<std::string> split(std::istream&& in, char separator) {
  std::vector<std::string> parts;
  for (std::string part; std::getline(in, part, separator);) parts.push_back(part);
  return parts;
}

std::vector<std::string> lines_of(const fs::path& file) { return split(std::ifstream(file), '\n'); }

bool lists(const std::string& list, std::string_view item) {
  return std::ranges::count(split(std::istringstream(list), ','), item) > 0;
}

/// The number after `key` at the start of a line. "max" and "unlimited" are no number.
std::optional<std::int64_t> number_in(const fs::path& file, std::string_view key = "") {
  for (const std::string& line : lines_of(file)) {
    std::int64_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number)
      return number;
  }
  return std::nullopt;
}

/// How one version of cgroups names things.
struct CgroupFiles {
  std::vector<const char*> limits;
  const char* usage;
  std::string stat_prefix;  // of the counters that include child groups
};

void add_cgroup(const fs::path& folder, const fs::path& name, bool v2,
                std::vector<FreeMemory>& found) {
  const CgroupFiles files =
      v2 ? CgroupFiles{{"memory.max", "memory.high"}, "memory.current", ""}
         : CgroupFiles{{"memory.limit_in_bytes"}, "memory.usage_in_bytes", "total_"};
  const fs::path stat = folder / "memory.stat";
  // The kernel drops cached files before it kills, so they are as good as free.
  const std::int64_t cache = number_in(stat, files.stat_prefix + "inactive_file ").value_or(0) +
                             number_in(stat, files.stat_prefix + "active_file ").value_or(0);
  const std::int64_t used =
      std::max<std::int64_t>(number_in(folder / files.usage).value_or(0) - cache, 0);
  const auto add = [&](std::optional<std::int64_t> limit) {
    if (limit) found.push_back({*limit - used, "cgroup " + name.string()});
  };
  for (const char* limit : files.limits) add(number_in(folder / limit));
  add(number_in(stat, "hierarchical_memory_limit "));  // v1: parents that a container cannot see
}

/// This process's group, from lines like "0::/a/b" (v2) or "4:cpu,memory:/a/b" (v1).
std::optional<fs::path> own_cgroup(const fs::path& root, bool v2) {
  for (const std::string& line : lines_of(root / "proc/self/cgroup")) {
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (v2 ? controllers.empty() : lists(controllers, "memory")) return line.substr(second + 1);
  }
  return std::nullopt;
}

void add_cgroups(const fs::path& root, std::vector<FreeMemory>& found) {
  for (const std::string& line : lines_of(root / "proc/self/mountinfo")) {
    // ID PARENT DEVICE TOP MOUNT_POINT OPTIONS [TAG...] - TYPE SOURCE SUPER_OPTIONS
    const std::vector<std::string> fields = split(std::istringstream(line), ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    const bool v2 = type == "cgroup2";
    if (!v2 && (type != "cgroup" || !lists(fields.back(), "memory"))) continue;

    fs::path name = fields[3];
    fs::path folder = root / fs::path(fields[4]).relative_path();
    add_cgroup(folder, name, v2, found);
    for (const fs::path& part : own_cgroup(root, v2).value_or(name).lexically_relative(name)) {
      if (part == "." || part == "..") break;
      add_cgroup(folder /= part, name /= part, v2, found);
    }
  }
}

void add_rlimits(const fs::path& root, int threads, std::vector<FreeMemory>& found) {
  const auto add = [&](const char* limit_key, const char* used_key, std::int64_t thread_bytes,
                       const char* source) {
    const std::optional<std::int64_t> limit = number_in(root / "proc/self/limits", limit_key);
    if (!limit) return;
    const std::int64_t room =
        *limit - number_in(root / "proc/self/status", used_key).value_or(0) * kKiB;
    // Where space is short, malloc shares arenas, so many threads need not take it all.
    found.push_back({room - std::min(threads * thread_bytes, room / 2), source});
  };
  add("Max address space", "VmSize:", kStackBytes + kArenaBytes, "ulimit -v");
  add("Max data size", "VmData:", kStackBytes, "ulimit -d");
}

}  // namespace

FreeMemory free_memory_under(const fs::path& root, int threads) {
  const std::optional<std::int64_t> available = number_in(root / "proc/meminfo", "MemAvailable:");
  if (!available)
    fail(
        "cannot tell how much memory is free, as /proc/meminfo has no MemAvailable. Give --budget "
        "a size.");
  std::vector<FreeMemory> found{{*available * kKiB, "MemAvailable"}};
  add_cgroups(root, found);
  add_rlimits(root, threads, found);
  FreeMemory least = *std::ranges::min_element(found, {}, &FreeMemory::bytes);
  least.bytes = std::max<std::int64_t>(least.bytes, 0);
  return least;
}

FreeMemory free_host_memory() {
  cpu_set_t allowed;
  const bool known = ::sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  return free_memory_under("/", known ? CPU_COUNT(&allowed) : CPU_SETSIZE);
}

}  // namespace koila
