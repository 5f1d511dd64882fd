#include "runtime/plan/machine.h"

#include <sched.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <limits>
#include <sstream>
#include <string>
#include <thread>

#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr int kNoLimit = std::numeric_limits<int>::max();
constexpr std::int64_t kKiB = 1024;

int affinity_threads() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof(allowed), &allowed) == 0) {
    return CPU_COUNT(&allowed);
  }
  return static_cast<int>(std::thread::hardware_concurrency());
}

/// The quota of one cgroup, in either version's files. "max" and -1 both mean that there is none.
int quota_threads(const std::filesystem::path& group) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (std::ifstream both(group / "cpu.max"); both) {
    both >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) {
    return kNoLimit;
  }
  return static_cast<int>(std::min<std::int64_t>(((quota - 1) / period) + 1, kNoLimit));
}

/// The tightest quota among this process's cgroups and their parents.
int cgroup_threads() {
  int threads = kNoLimit;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    std::filesystem::path group = controllers.empty() ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu";
    threads = std::min(threads, quota_threads(group));
    for (const auto& part : std::filesystem::path(path).relative_path()) {
      group /= part;
      threads = std::min(threads, quota_threads(group));
    }
  }
  return threads;
}

int requested_threads() {
  const char* text = std::getenv("OMP_NUM_THREADS");  // NOLINT(concurrency-mt-unsafe): read only
  int threads = 0;
  std::istringstream(text == nullptr ? "" : text) >> threads;
  return threads > 0 ? threads : kNoLimit;
}

}  // namespace

Machine this_machine(bool cuda) {
  const bool portable = std::getenv("KOILA_PORTABLE") != nullptr;  // NOLINT(concurrency-mt-unsafe)
  const int threads = std::min({affinity_threads(), cgroup_threads(), requested_threads()});
  return {.threads = std::max(threads, 1), .portable = portable, .cuda = cuda};
}

Symbol threads_symbol() {
  static const Symbol symbol("$threads");
  return symbol;
}

Symbol portable_symbol() {
  static const Symbol symbol("$portable");
  return symbol;
}

Symbol cuda_symbol() {
  static const Symbol symbol("$cuda");
  return symbol;
}

void bind(Bindings& bindings, const Machine& machine) {
  bindings.set(threads_symbol(), machine.threads);
  bindings.set(portable_symbol(), machine.portable ? 1 : 0);
  bindings.set(cuda_symbol(), machine.cuda ? 1 : 0);
}

std::int64_t charged_bytes(std::int64_t bytes, bool cuda) {
  // A cache line on the CPU, and the smallest block of LibTorch's CUDA allocator.
  const std::int64_t unit = cuda ? 512 : 64;
  if (bytes > std::numeric_limits<std::int64_t>::max() - unit) {
    fail("a size of ", bytes, " bytes is too large");
  }
  return (bytes + unit - 1) / unit * unit;
}

std::int64_t reserve_bytes(const Machine& machine) {
  // On the CPU, ATen wraps scalars in tensors and keeps a few partial results for each thread.
  // On a GPU, ATen keeps 33 MiB for cuBLAS, and its allocator uses some pages only in part.
  return machine.cuda ? 96 * kKiB * kKiB : (2 * kKiB) + (256 * std::int64_t{machine.threads});
}

}  // namespace koila
