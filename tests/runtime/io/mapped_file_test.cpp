#include "runtime/io/mapped_file.h"

#include <doctest/doctest.h>
#include <sys/stat.h>

#include "tests/support/scratch_folder.h"

namespace koila {
namespace {

using doctest::Contains;

TEST_CASE("a mapped file shows its bytes, after a move too") {
  ScratchFolder folder;
  MappedFile file(folder.write("empty", ""));
  CHECK(file.bytes().empty());
  file = MappedFile(folder.write("a", "abc"));
  REQUIRE(file.bytes().size() == 3);
  CHECK(file.bytes()[2] == std::byte{'c'});
}

TEST_CASE("only a regular file is read") {
  const ScratchFolder folder;
  REQUIRE(::mkfifo((folder / "pipe").c_str(), S_IRWXU) == 0);
  CHECK_THROWS_WITH_AS(MappedFile(folder / "pipe"), Contains("pipe is not a regular file"), Error);
  CHECK_THROWS_WITH_AS(MappedFile(folder.path()), Contains("is a folder"), Error);
  CHECK_THROWS_WITH_AS(MappedFile(folder / "gone"), Contains("gone: No such file"), Error);
}

}  // namespace
}  // namespace koila
