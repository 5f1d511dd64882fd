// The process's memory as the kernel counts it.

#include <doctest/doctest.h>
#include <unistd.h>

#include <cstdint>
#include <fstream>

#include "tests/runtime/api/sample_plan.h"
#include "tests/support/bytes.h"

namespace koila::sample {
namespace {

std::int64_t resident_bytes() {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

TEST_CASE("trim gives warm memory back" * doctest::skip(device() != "cpu")) {
  Runner runner = sample::runner({.kind = Kind::inference}, {});
  const NamedTensors inputs = batch(32 * kMiB / (kWidth * 4));
  runner.trim();
  runner.step(inputs);
  const std::int64_t warm = resident_bytes();
  runner.trim();
  CHECK(resident_bytes() <= warm - (30 * kMiB));
}

TEST_CASE("a thousand steps of changing shapes take no more memory than the first hundred") {
  Runner runner = tight_runner({.kind = Kind::callers_loss, .noise = true}, 700, kMiB / 4);
  const std::int64_t idle = runner.budget().held_bytes();
  const at::Tensor x = batch(700).at("x");
  std::int64_t settled = 0;
  for (int step = 0; step < 1000; ++step) {
    if (step == 100) settled = resident_bytes();
    runner.forward({{"x", x.narrow(0, 0, 1 + (step * 397 % 700))}}).output().sum().backward();
    runner.zero_grad();
    REQUIRE(runner.budget().held_bytes() == idle);
  }
  // A leak of one gradient in each step would be 56 MiB.
  CHECK(resident_bytes() - settled < 4 * kMiB);
}

}  // namespace
}  // namespace koila::sample
