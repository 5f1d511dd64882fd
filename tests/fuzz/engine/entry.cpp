// What libFuzzer calls. scripts/fuzz builds it, and names the parser in KOILA_PARSER.

#include <cstdlib>
#include <random>
#include <string>

#include "tests/fuzz/parsers/changed_operand.h"
#include "tests/fuzz/parsers/parsers.h"
#include "tests/support/changed_number.h"

namespace {

std::string_view parser_name() {
  const char* parser = std::getenv("KOILA_PARSER");
  return parser != nullptr ? parser : "size";
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are libFuzzer's
extern "C" {

std::size_t LLVMFuzzerMutate(char* bytes, std::size_t size, std::size_t room);

int LLVMFuzzerTestOneInput(const char* bytes, std::size_t size) {
  koila::accepts(parser_name(), {bytes, size});
  return 0;
}

/// Most changes to a byte only break the syntax, so every other change is to a whole number, or to
/// a graph's operand.
std::size_t LLVMFuzzerCustomMutator(char* bytes, std::size_t size, std::size_t room,
                                    unsigned seed) {
  std::mt19937 random(seed);
  if (size == 0 || random() % 2 == 0) return LLVMFuzzerMutate(bytes, size, room);
  if (parser_name() == "onnx")
    return koila::with_operand_changed({bytes, size}, random).copy(bytes, room);
  return koila::with_number_changed({bytes, size}, random).copy(bytes, room);
}
}
// NOLINTEND(readability-identifier-naming)
