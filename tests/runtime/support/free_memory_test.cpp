#include "runtime/support/free_memory.h"

#include <doctest/doctest.h>
#include <sys/resource.h>

#include "tests/support/bytes.h"
#include "tests/support/scratch_folder.h"

namespace koila {
namespace {

std::string mib(std::int64_t count) { return concat(count * kMiB, "\n"); }

/// A machine with 8,000 MiB available, and no other limit until a test adds one.
struct SampleMachine {
  SampleMachine() {
    root.write("proc/meminfo",
               "MemTotal: 16384000 kB\nMemFree: 1024 kB\nMemAvailable:    8192000 kB\n");
    root.write("proc/self/status",
               "VmPeak:\t 999999 kB\nVmSize:\t 512000 kB\nVmData:\t 102400 kB\n");
    limit("unlimited", "unlimited");
  }

  void limit(const std::string& address_space, const std::string& data) {
    root.write("proc/self/limits", concat("Limit Soft Limit Hard Limit Units\nMax data size  ",
                                          data, "  unlimited  bytes\nMax address space  ",
                                          address_space, "  unlimited  bytes\n"));
  }

  void join_v2(const char* group) {
    root.write("proc/self/mountinfo",
               "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
               "30 22 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n");
    root.write("proc/self/cgroup", concat("0::", group, "\n"));
  }

  void join_v1(const char* top, const char* group) {
    root.write("proc/self/mountinfo",
               concat("31 22 0:27 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n32 22 0:28 ", top,
                      " /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"));
    root.write("proc/self/cgroup", concat("5:cpu,cpuacct:/other\n4:memory:", group, "\n0::/\n"));
  }

  void set(const std::string& file, const std::string& text) {
    root.write("sys/fs/cgroup/" + file, text);
  }

  void check(std::int64_t mebibytes, const std::string& source) const {
    const FreeMemory free = free_memory_under(root.path(), /*threads=*/2);
    CHECK(free.bytes == mebibytes * kMiB);
    CHECK(free.source == source);
  }

  ScratchFolder root;
};

TEST_CASE_FIXTURE(SampleMachine, "with no limit, the free memory is MemAvailable") {
  check(8000, "MemAvailable");
  root.write("proc/meminfo", "MemFree: 1024 kB\n");
  CHECK_THROWS_WITH_AS(free_memory_under(root.path(), 1), doctest::Contains("--budget"), Error);
}

TEST_CASE_FIXTURE(SampleMachine, "cgroup v2: the least headroom of a group and its parents") {
  join_v2("/jobs/7");
  set("jobs/7/memory.max", "max\n");
  set("jobs/7/memory.current", mib(500));
  check(8000, "MemAvailable");

  set("jobs/7/memory.max", mib(2000));
  check(2000 - 500, "cgroup /jobs/7");
  set("jobs/7/memory.stat",
      "file " + mib(400) + "inactive_file " + mib(200) + "active_file " + mib(100));
  check(2000 - 500 + 200 + 100, "cgroup /jobs/7");
  set("jobs/7/memory.high", mib(1200));
  check(1200 - 500 + 200 + 100, "cgroup /jobs/7");

  set("jobs/memory.max", mib(4000));
  set("jobs/memory.current", mib(3900));
  check(100, "cgroup /jobs");
  set("jobs/memory.current", mib(4001));
  check(0, "cgroup /jobs");
}

TEST_CASE_FIXTURE(SampleMachine, "cgroup v2: a container sees its group as the root") {
  join_v2("/");
  set("memory.max", mib(1024));
  set("memory.current", mib(24));
  check(1000, "cgroup /");
}

TEST_CASE_FIXTURE(SampleMachine, "cgroup v1: the least headroom of a group and its parents") {
  join_v1("/", "/slurm/job");
  set("memory/slurm/job/memory.limit_in_bytes", "9223372036854771712\n");
  set("memory/slurm/job/memory.usage_in_bytes", mib(300));
  check(8000, "MemAvailable");

  set("memory/slurm/memory.limit_in_bytes", mib(1000));
  set("memory/slurm/memory.usage_in_bytes", mib(600));
  set("memory/slurm/memory.stat", "inactive_file 0\ntotal_inactive_file " + mib(50));
  check(1000 - 600 + 50, "cgroup /slurm");
}

TEST_CASE_FIXTURE(SampleMachine, "cgroup v1: a container's mount starts at its own group") {
  join_v1("/docker/abc", "/docker/abc");
  set("memory/memory.limit_in_bytes", mib(2000));
  set("memory/memory.usage_in_bytes", mib(100));
  check(1900, "cgroup /docker/abc");
  set("memory/memory.stat", "hierarchical_memory_limit " + mib(700));
  check(600, "cgroup /docker/abc");
}

TEST_CASE_FIXTURE(SampleMachine, "rlimits leave room for what is mapped, and for threads") {
  limit(concat(2000 * kMiB), "unlimited");
  check(2000 - 500 - 2 * 72, "ulimit -v");
  limit(concat(2000 * kMiB), concat(1000 * kMiB));
  check(1000 - 100 - 2 * 8, "ulimit -d");
  limit(concat(600 * kMiB), "unlimited");
  check((600 - 500) / 2, "ulimit -v");
}

#ifndef __SANITIZE_ADDRESS__  // which maps terabytes
TEST_CASE("a real limit on the address space is respected") {
  rlimit before{};
  REQUIRE(::getrlimit(RLIMIT_AS, &before) == 0);
  const rlimit lowered{256 * kMiB, before.rlim_max};
  REQUIRE(::setrlimit(RLIMIT_AS, &lowered) == 0);
  const FreeMemory free = free_host_memory();
  REQUIRE(::setrlimit(RLIMIT_AS, &before) == 0);
  CHECK(free.source == "ulimit -v");
  CHECK(free.bytes < 256 * kMiB);
}
#endif

}  // namespace
}  // namespace koila
