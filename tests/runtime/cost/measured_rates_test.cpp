#include "runtime/cost/measured_rates.h"

#include <doctest/doctest.h>

#include <cstdlib>

#include "tests/support/scratch_folder.h"

namespace koila {
namespace {

TEST_CASE("measured rates are kept for one machine, unless their file is damaged") {
  ScratchFolder folder;
  ::setenv("KOILA_CACHE_DIR", folder.path().c_str(), 1);
  const Machine machine{.threads = 3};
  CHECK_FALSE(known_rates(machine).measured);

  CostModel rates = cost_model_of(machine);
  rates.memory_bytes_per_second = 1234;
  keep_rates(machine, rates);
  CHECK(known_rates(machine).measured);
  CHECK(known_rates(machine).memory_bytes_per_second == 1234);
  CHECK(cost_model_of(machine).memory_bytes_per_second != 1234);
  CHECK_FALSE(known_rates({.threads = 4}).measured);
  CHECK_FALSE(known_rates({.threads = 3, .cuda = true}).measured);

  const std::filesystem::path file = *std::filesystem::directory_iterator(folder / "rates");
  const std::string text = folder.read(file);
  const std::string before = text.substr(0, text.find("1234"));
  for (const char* ending : {"", "12", "0\n", "-1\n", "nan\n", "1e999\n"}) {
    folder.write(file, before + ending);
    CHECK_FALSE(known_rates(machine).measured);
  }
  ::unsetenv("KOILA_CACHE_DIR");
}

}  // namespace
}  // namespace koila
