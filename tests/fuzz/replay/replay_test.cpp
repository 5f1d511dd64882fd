// The fuzzer's seeds, and what it has found. Those called refused-* must be, and the others load.

#include <doctest/doctest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>

#include "tests/fuzz/parsers/changed_operand.h"
#include "tests/fuzz/parsers/parsers.h"

namespace koila {
namespace {

std::string bytes_in_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

TEST_CASE("each input of the fuzzer loads or is refused, as its name says") {
  int count = 0;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(KOILA_FUZZ_INPUTS)) {
    if (entry.is_directory()) continue;
    const std::string parser = entry.path().parent_path().filename();
    const std::string name = entry.path().filename();
    INFO(parser, "/", name);
    CHECK(accepts(parser, bytes_in_file(entry.path())) == !name.starts_with("refused-"));
    ++count;
  }
  CHECK(count >= 7);
}

TEST_CASE("a graph with constant, absent or resized operands compiles or is refused") {
  constexpr int kRounds = 24;
  const char* folder = std::getenv("KOILA_FUZZ_MODELS");
  int compiled = 0;
  int refused = 0;
  for (const auto& entry : std::filesystem::directory_iterator(
           folder != nullptr ? folder : KOILA_FUZZ_INPUTS "/onnx")) {
    for (int round = 0; round < kRounds; ++round) {
      INFO(entry.path().filename(), ", round ", round);
      std::mt19937 random(round);
      std::string model = bytes_in_file(entry.path());
      for (int edit = 0; edit <= round % 3; ++edit) model = with_operand_changed(model, random);
      CHECK_NOTHROW(++(accepts("onnx", model) ? compiled : refused));
    }
  }
  CHECK(compiled > refused / 4);
  CHECK(refused > compiled / 10);
}

}  // namespace
}  // namespace koila
