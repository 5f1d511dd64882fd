#include "runtime/support/budget.h"

#include <doctest/doctest.h>

#include <limits>
#include <random>

#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"
#include "tests/support/bytes.h"

namespace koila {
namespace {

std::int64_t size_of(std::string_view text) {
  return resolve_budget(text, []() -> FreeMemory { fail("a size asked for the free memory"); })
      .bytes;
}

TEST_CASE("a budget is bytes, or a size with a decimal or a binary unit") {
  CHECK(size_of("12345") == 12345);
  CHECK(size_of("100 B") == 100);
  CHECK(size_of("512MiB") == 512 * kMiB);
  CHECK(size_of(" 512mi ") == 512 * kMiB);
  CHECK(size_of("2g") == 2048 * kMiB);
  CHECK(size_of(".5T") == 512 * kMiB * 1024);
  CHECK(size_of("1.5 GB") == 1'500'000'000);
  CHECK(size_of("1.001kB") == 1001);
}

TEST_CASE("auto and percentages are shares of the free memory") {
  const auto free = [] { return FreeMemory{1000 * kMiB, "ulimit -v"}; };
  const Budget automatic = resolve_budget("auto", free);
  CHECK(automatic.bytes == 900 * kMiB);
  CHECK(automatic.origin == "90% of 1000 MiB available (ulimit -v)");
  CHECK(automatic.relative);
  CHECK(resolve_budget("12.5 %", free).bytes == 125 * kMiB);
  CHECK_FALSE(resolve_budget("1g", free).relative);
}

TEST_CASE("a misspelt budget is refused and quoted") {
  for (const char* text :
       {"", "lots", "GiB", "-1g", "0", "0.1", "1e3", "1,5g", "5 gigs", "1g 2m", "inf", "nan%", "0%",
        "101%", "%", "0x10", "99999999999999999999", "9000000t"}) {
    CHECK(budget_problem(text).starts_with(concat("--budget '", text, "'")));
  }
}

TEST_CASE("bytes are shown to three figures") {
  CHECK(format_bytes(0) == "0 B");
  CHECK(format_bytes(1023) == "1023 B");
  CHECK(format_bytes(731 * kMiB) == "731 MiB");
  CHECK(format_bytes(1536 * kMiB) == "1.5 GiB");
  CHECK(format_bytes(kMiB - 1) == "1 MiB");
  CHECK(format_bytes(-2048) == "-2 KiB");
  CHECK(format_bytes(std::numeric_limits<std::int64_t>::max()) == "8 EiB");
}

TEST_CASE("a suggested budget is enough, and hardly more") {
  CHECK(budget_flag_for(731 * kMiB) == "731MiB");
  CHECK(budget_flag_for(731 * kMiB + 1) == "732MiB");
  CHECK(budget_flag_for(0) == "1KiB");
  std::mt19937_64 random(1);
  for (int round = 0; round < 1000; ++round) {
    const auto bytes = static_cast<std::int64_t>(random() >> (12 + round % 50));
    const std::int64_t suggested = size_of(budget_flag_for(bytes));
    CHECK(suggested >= bytes);
    CHECK(suggested - bytes <= std::max<std::int64_t>(bytes / 100, 1024));
  }
}

}  // namespace
}  // namespace koila
