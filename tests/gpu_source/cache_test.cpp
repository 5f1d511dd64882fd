#include <doctest/doctest.h>
#include <unistd.h>

#include <fstream>

#include "runtime/kernels/cuda/nvrtc/compiler.h"
#include "runtime/support/fail.h"

namespace koila::gpu {
namespace {

namespace fs = std::filesystem;

constexpr const char* kProgram = "extern \"C\" __global__ void one(int* x) { *x = 1; }";

struct Cache {
  fs::path folder = fs::temp_directory_path() / concat("koila-kernel-cache-", getpid());
  ~Cache() { fs::remove_all(folder); }
  [[nodiscard]] fs::path first_entry() const { return *fs::directory_iterator(folder); }
  [[nodiscard]] std::string text() const { return concat(std::ifstream(first_entry()).rdbuf()); }
};

TEST_CASE_FIXTURE(Cache, "a kernel is compiled once for each source and architecture") {
  const std::string cubin = compile_cached(kProgram, 75, folder);
  CHECK(cubin.starts_with("\177ELF"));
  const auto long_ago = fs::last_write_time(first_entry()) - std::chrono::hours(1);
  fs::last_write_time(first_entry(), long_ago);
  CHECK(compile_cached(kProgram, 75, folder) == cubin);
  CHECK((fs::last_write_time(first_entry()) == long_ago));

  CHECK(compile_cached(kProgram, 90, folder) != cubin);
  CHECK(compile_cached("extern \"C\" __global__ void one(int* x) { *x = 2; }", 75, folder) !=
        cubin);
  CHECK(std::distance(fs::directory_iterator(folder), {}) == 3);
}

TEST_CASE_FIXTURE(Cache, "a damaged entry, or another kernel's, is replaced") {
  compile_cached(kProgram, 90, folder);
  const std::string other = text();
  fs::remove(first_entry());
  const std::string cubin = compile_cached(kProgram, 75, folder);
  const std::string whole = text();
  std::string flipped = whole;
  flipped[whole.size() - 100] ^= 1;
  for (const std::string& damaged : {std::string(), whole.substr(0, 500), flipped, other}) {
    std::ofstream(first_entry()) << damaged;
    CHECK(compile_cached(kProgram, 75, folder) == cubin);
    CHECK(text() == whole);
  }
}

TEST_CASE_FIXTURE(Cache, "a cache that cannot be written costs only time") {
  const std::string cubin = compile_cached(kProgram, 75, folder);
  const fs::path entry = first_entry();
  CHECK(compile_cached(kProgram, 75, entry / "below a file") == cubin);
  CHECK(compile_cached(kProgram, 75, "") == cubin);
  fs::remove(entry);
  fs::create_directory(entry);
  CHECK(compile_cached(kProgram, 75, folder) == cubin);
}

TEST_CASE("a GPU that is newer than NVRTC gets PTX, and one that is too old a reason") {
  CHECK(compile(kProgram, 990).find(".entry one(") != std::string::npos);
  CHECK_THROWS_WITH(compile(kProgram, 61), doctest::Contains("is sm_61, and Koila needs sm_75"));
  CHECK_THROWS_WITH(compile("no such source", 75), doctest::Contains("error"));
}

}  // namespace
}  // namespace koila::gpu
