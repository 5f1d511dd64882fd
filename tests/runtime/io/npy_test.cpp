#include "runtime/io/npy.h"

#include <doctest/doctest.h>

#include "tests/support/scratch_folder.h"

namespace koila {
namespace {

std::string npy(const char* descr, const char* order, const char* shape, int version = 1) {
  const std::string header =
      concat("{'descr': ", descr, ", 'fortran_order': ", order, ", 'shape': ", shape, ", }  \n");
  return concat("\x93NUMPY", static_cast<char>(version), '\0', static_cast<char>(header.size()),
                std::string(version == 1 ? 1 : 3, '\0'), header, "12345678");
}

StoredArray header_of(const std::string& content) {
  ScratchFolder folder;
  return read_npy_header(InputFile(folder.write("labels.npy", content)), 0, std::ssize(content));
}

void check_npy_refused(const std::string& content, const char* reason) {
  CHECK_THROWS_WITH_AS(header_of(content), doctest::Contains(reason), Error);
}

TEST_CASE("a .npy header of any version gives the array's place") {
  for (const int version : {1, 2, 3}) {
    const std::string content = npy("'<i2'", "False", "(2, 2)", version);
    const StoredArray array = header_of(content);
    CHECK(array.type == number_type(DType::i16));
    CHECK(array.shape == std::vector<std::int64_t>{2, 2});
    CHECK(array.is_contiguous());
    CHECK(content.substr(array.offset, array.bytes()) == "12345678");
  }
  const StoredArray fortran = header_of(npy("'>u2'", "True", "(2, 1, 2)"));
  CHECK(concat(fortran.type) == "big-endian u16");
  CHECK(fortran.strides == std::vector<std::int64_t>{1, 2, 2});
  CHECK(header_of(npy("'|u1'", "False", "(8,)")).shape == std::vector<std::int64_t>{8});
  CHECK(header_of(npy("'<f8'", "False", "()")).shape.empty());
}

TEST_CASE("a .npy file that would be misread is refused") {
  check_npy_refused("", "it is empty");
  check_npy_refused("1, 2, 3, 4", "not a .npy file");
  check_npy_refused(npy("'<f4'", "False", "(2,)", 4), "version 4");
  check_npy_refused(npy("'<f4'", "False", "(2,)").substr(0, 30), "cut short");
  check_npy_refused(npy("'<c8'", "False", "(1,)"), "'<c8'");
  check_npy_refused(npy("'|O'", "False", "(1,)"), "'|O'");
  check_npy_refused(npy("[('a', '<f4')]", "False", "(2,)"), "no plain 'descr'");
  check_npy_refused(npy("'<i2'", "1", "(2, 2)"), "fortran_order");
  check_npy_refused(npy("'<f4'", "False", "(3,)"), "needs 12 bytes, and it has 8");
  check_npy_refused(npy("'<f4'", "False", "(-1, -2)"), "negative");
  check_npy_refused(npy("'<f4'", "False", "(2x,)"), "'2x'");
  check_npy_refused(npy("'<f4'", "False", "(4611686018427387906,)"), "overflows");
}

}  // namespace
}  // namespace koila
