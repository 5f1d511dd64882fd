#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace koila {

struct FreeMemory {
  std::int64_t bytes = 0;
  std::string source;  // the limit that binds: "MemAvailable", "ulimit -v", "cgroup /jobs"
};

/// What this process can still take: the least of MemAvailable, the headroom of its cgroup and of
/// each parent (v1 and v2), and the room under `ulimit -v` and `ulimit -d`.
FreeMemory free_host_memory();

/// The same, from the proc and sys folders under `root`, for a process that may start `threads`.
FreeMemory free_memory_under(const std::filesystem::path& root, int threads);

}  // namespace koila
