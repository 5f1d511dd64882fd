#include "runtime/io/safetensors.h"

#include <doctest/doctest.h>

#include <random>

#include "tests/support/scratch_folder.h"

namespace koila {
namespace {

using doctest::Contains;

std::string file_with(const std::string& header, const std::string& data) {
  std::string length(8, '\0');
  for (std::size_t i = 0; i < 8; ++i) length[i] = static_cast<char>(header.size() >> (8 * i));
  return length + header + data;
}

std::string entry(const char* name, const char* dtype, const std::string& shape,
                  const char* offsets) {
  return concat('"', name, R"(":{"dtype":")", dtype, R"(","shape":[)", shape,
                R"(],"data_offsets":[)", offsets, "]}");
}

void check_refused(const std::string& content, const char* reason) {
  ScratchFolder folder;
  const auto path = folder.write("bad.safetensors", content);
  CHECK_THROWS_WITH_AS(SafetensorsReader{path}, Contains(reason), Error);
  CHECK_THROWS_WITH_AS(SafetensorsReader{path}, Contains("bad.safetensors"), Error);
}

void check_entries_refused(const std::string& entries, const char* reason) {
  check_refused(file_with("{" + entries + "}", "12345678"), reason);
}

TensorSource source(const char* name, DType dtype, std::vector<std::int64_t> shape,
                    const char* data) {
  return {name, dtype, std::move(shape), [data](AtomicFile& file) { file.write(data); }};
}

std::string data_of(const SafetensorsReader& reader, const TensorEntry& tensor) {
  std::string data(tensor.bytes, ' ');
  reader.read(tensor, std::as_writable_bytes(std::span(data)));
  return data;
}

TEST_CASE("safetensors are written as the format says, widest type first") {
  const ScratchFolder folder;
  AtomicFile file(folder / "a");
  write_safetensors(file,
                    {source("a", DType::u8, {3}, "abc"), source("b", DType::f32, {}, "wxyz")});
  file.commit();
  // The checksum is from xxhsum, by the rule in docs/plan-format.md.
  CHECK(folder.read("a") == file_with(R"({"__metadata__":{"koila.checksum":"bb8138189031a010"},)"
                                      R"("a":{"data_offsets":[4,7],"dtype":"U8","shape":[3]},)"
                                      R"("b":{"data_offsets":[0,4],"dtype":"F32","shape":[]}}  )",
                                      "wxyzabc"));
}

TEST_CASE("safetensors round-trip names, shapes, data and metadata") {
  const ScratchFolder folder;
  const char* name = R"(grad/"[[[[[[[[[\é)";
  AtomicFile file(folder / "a");
  write_safetensors(
      file, {source(name, DType::bf16, {2, 1}, "wxyz"), source("empty", DType::i64, {0, 5}, "")},
      {{"version", "1"}});
  file.commit();

  const SafetensorsReader reader(folder / "a");
  REQUIRE(reader.entries().size() == 2);
  CHECK(reader.metadata().at("version") == "1");
  CHECK(reader.find("absent") == nullptr);
  CHECK(reader.find("empty")->bytes == 0);
  const TensorEntry& tensor = *reader.find(name);
  CHECK(tensor.dtype == DType::bf16);
  CHECK(tensor.shape == std::vector<std::int64_t>{2, 1});
  CHECK(data_of(reader, tensor) == "wxyz");
  CHECK_THROWS_WITH_AS(reader.read(tensor, {}), Contains("has 4 bytes, not 0"), Error);

  std::filesystem::resize_file(folder / "a", tensor.offset + 1);
  CHECK_THROWS_WITH_AS(data_of(reader, tensor), Contains("cut short"), Error);
}

TEST_CASE("the writer refuses what no reader could load") {
  const ScratchFolder folder;
  AtomicFile file(folder / "a");
  const TensorSource a = source("a", DType::u8, {2}, "abc");
  CHECK_THROWS_WITH_AS(write_safetensors(file, {a, a}), Contains("'a' is taken"), Error);
  CHECK_THROWS_WITH_AS(write_safetensors(file, {a}), Contains("gave 3 bytes"), Error);
  CHECK_THROWS_WITH_AS(write_safetensors(file, {source("\xff", DType::u8, {0}, "")}),
                       Contains("UTF-8"), Error);
}

TEST_CASE("a file that is not safetensors is refused") {
  check_refused("", "empty");
  check_refused("abc", "cut short");
  check_refused(std::string(20, '\xff'), "another format");
  check_refused(file_with("{}      ", "").substr(0, 12), "inside its header");
  check_refused(file_with("[]", ""), "not a JSON object");
  check_refused(file_with("{", ""), "not a JSON object");
  check_refused(file_with(std::string(100'000, '['), ""), "nests deeper");
}

TEST_CASE("a header that lies or overflows is refused") {
  check_entries_refused(entry("a", "F32", "3", "0,8"), "12 bytes");
  check_entries_refused(entry("a", "F32", "2", "8,0"), "data_offsets");
  check_entries_refused(entry("a", "F32", "2", "0"), "data_offsets");
  check_entries_refused(entry("a", "U8", "1099511627776", "0,1099511627776"), "cut short");
  // 4 * (2^62 + 2) wraps round to 8.
  check_entries_refused(entry("a", "F32", "4611686018427387906", "0,8"), "overflows");
  check_entries_refused(entry("a", "F32", "0,4294967296,4294967296", "0,0"), "overflows");
  for (const char* size : {"-2", "2.0", "\"2\"", "9223372036854775808", "1e30"}) {
    check_entries_refused(entry("a", "F32", size, "0,8"), "whole numbers");
  }
  std::string ones = "1";
  for (std::size_t i = 0; i < kMaxFileRank; ++i) ones += ",1";
  check_entries_refused(entry("a", "F64", ones, "0,8"), "33 dimensions");
  check_entries_refused(entry("a", "F8_E4M3", "8", "0,8"), "F8_E4M3");
  check_entries_refused(entry("a", "U8", "8", "0,8") + "," + entry("b", "U8", "4", "4,8"),
                        "'b' overlaps");
  check_entries_refused(entry("a", "U8", "4", "0,4") + "," + entry("a", "U8", "4", "4,8"), "gap");
  check_entries_refused(entry("a", "U8", "5", "0,5"), "last 3 bytes");
  check_entries_refused(R"("a":1)", "no 'dtype'");
  check_entries_refused(R"("a":{"dtype":"U8"})", "no list 'shape'");
  check_entries_refused(R"("__metadata__":{"a":1})", "metadata");
}

TEST_CASE("a damaged header is refused or still describes bytes of the file") {
  const std::string good =
      file_with("{" + entry("a", "F32", "1,1", "0,4") + "," + entry("b", "I16", "2", "4,8") + "}",
                "12345678");
  const std::string_view alphabet = "0123456789-,.:\"[]{}\\e ";
  ScratchFolder folder;
  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    std::string damaged = good;
    damaged[random() % good.size()] = alphabet[random() % alphabet.size()];
    try {
      const SafetensorsReader reader(folder.write("a", damaged));
      for (const TensorEntry& tensor : reader.entries()) CHECK(data_of(reader, tensor).size() == 4);
    } catch (const Error& error) {
      CHECK(error.what() == Contains("as a safetensors file"));
    }
  }
}

}  // namespace
}  // namespace koila
