#include "runtime/io/atomic_file.h"

#include <doctest/doctest.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/support/scratch_folder.h"

namespace koila {
namespace {

namespace fs = std::filesystem;
using doctest::Contains;

void replace(const fs::path& path, std::string_view text) {
  AtomicFile file(path);
  file.write(text);
  file.commit();
}

TEST_CASE("an atomic file replaces the old one only at commit") {
  ScratchFolder folder;
  AtomicFile file(folder.write("a", "old"));
  file.write("new ");
  file.write("text");
  CHECK(folder.read("a") == "old");
  file.commit();
  CHECK(folder.read("a") == "new text");
  CHECK(folder.entry_count() == 1);
}

TEST_CASE("an atomic file that is abandoned leaves nothing") {
  ScratchFolder folder;
  AtomicFile(folder.write("a", "old")).write("new");
  AtomicFile(folder / "b").write("new");
  CHECK(folder.read("a") == "old");
  CHECK(folder.entry_count() == 1);
}

TEST_CASE("a commit that fails leaves nothing") {
  const ScratchFolder folder;
  {
    AtomicFile file(folder / "a");
    fs::create_directory(folder / "a");
    CHECK_THROWS_WITH_AS(file.commit(), Contains("Is a directory"), Error);
  }
  CHECK(folder.entry_count() == 1);
}

TEST_CASE("an atomic file keeps a link and the old permissions") {
  ScratchFolder folder;
  fs::permissions(folder.write("a", "old"), fs::perms::owner_all);
  fs::create_symlink("a", folder / "link");
  replace(folder / "link", "new");
  CHECK(fs::is_symlink(folder / "link"));
  CHECK(folder.read("a") == "new");
  CHECK(fs::status(folder / "a").permissions() == fs::perms::owner_all);
}

TEST_CASE("a pipe is written to, never replaced") {
  const ScratchFolder folder;
  const fs::path pipe = folder / "pipe";
  REQUIRE(::mkfifo(pipe.c_str(), S_IRWXU) == 0);
  CHECK_THROWS_WITH_AS(replace(pipe, "nobody reads"), Contains("pipe"), Error);

  const int reader = ::open(pipe.c_str(), O_RDONLY | O_NONBLOCK);
  replace(pipe, "text");
  std::string text(4, ' ');
  CHECK(::read(reader, text.data(), text.size()) == 4);
  ::close(reader);
  CHECK(text == "text");
  CHECK(fs::is_fifo(pipe));
}

TEST_CASE("a path that cannot be written fails when it is opened") {
  const ScratchFolder folder;
  CHECK_THROWS_WITH_AS(AtomicFile(folder / "no/a"), Contains("no/a: No such file"), Error);
  CHECK_THROWS_WITH_AS(AtomicFile(folder.path()), Contains("Is a directory"), Error);
  CHECK_THROWS_WITH_AS(AtomicFile(folder / "new/"), Contains("Is a directory"), Error);
  CHECK_THROWS_WITH_AS(AtomicFile(""), Contains("empty name"), Error);
}

}  // namespace
}  // namespace koila
