#include <doctest/doctest.h>

#include "runtime/io/checksum.h"
#include "runtime/io/distinct_files.h"
#include "runtime/io/file_lock.h"
#include "runtime/io/safetensors.h"
#include "tests/support/scratch_folder.h"

namespace koila {
namespace {

namespace fs = std::filesystem;
using doctest::Contains;

TEST_CASE("a file is known by any of its names") {
  ScratchFolder folder;
  const fs::path input = folder.write("in/a", "data");
  fs::create_symlink("in/a", folder / "soft");
  fs::create_hard_link(input, folder / "hard");
  fs::create_directory_symlink("in", folder / "door");
  fs::create_symlink("door/new", folder / "dangling");
  for (const char* name : {"in/./a", "in/../in/a", "soft", "hard", "door/a"}) {
    CHECK_THROWS_WITH(check_distinct("-o", folder / name, {"", input}), Contains("overwrite"));
    CHECK_THROWS_WITH(check_distinct("-o", input, {folder / name}), Contains("overwrite"));
  }
  CHECK_THROWS(check_distinct("-o", folder / "dangling", {folder / "in/new"}));
  CHECK_NOTHROW(check_distinct("-o", folder / "a", {input}));
  CHECK_NOTHROW(check_distinct("-o", "/dev/null", {"/dev/null"}));
  fs::create_symlink("loop", folder / "loop");
  CHECK_THROWS_WITH(check_distinct("-o", folder / "loop", {input}), Contains("symbolic links"));
}

TEST_CASE("opened files are listed by each list that lives") {
  ScratchFolder folder;
  const OpenedFiles outer;
  const InputFile a(folder.write("a", ""));
  {
    const OpenedFiles inner;
    const InputFile b(folder.write("b", ""));
    const InputFile again(b.path());
    CHECK(inner.paths() == std::vector{folder / "b"});
  }
  CHECK(outer.paths() == std::vector{folder / "a", folder / "b"});
}

TEST_CASE("a lock outlasts the replacing of its file, and leaves nothing") {
  ScratchFolder folder;
  fs::create_symlink("c", folder / "link");
  {
    const FileLock lock(folder / "c", FileLock::Writes::replacing);
    AtomicFile(folder / "link").commit();
    CHECK_THROWS_WITH(FileLock(folder / "link", FileLock::Writes::replacing), Contains("in use"));
  }
  CHECK_NOTHROW(FileLock(folder / "c", FileLock::Writes::replacing));
  CHECK(fs::is_symlink(folder / "link"));
  CHECK(folder.entry_count() == 2);
}

TEST_CASE("a checksum is XXH3's, in any pieces") {
  CHECK(Checksum().text() == "2d06800538d394c2");
  ScratchFolder folder;
  std::string text(700'000, 'x');
  text[600'000] = 'y';
  Checksum whole;
  whole.add(std::as_bytes(std::span(text)));
  CHECK(checksum_of(InputFile(folder.write("a", "12" + text + "3")), 2, 700'000) == whole.text());
}

TEST_CASE("no flipped bit changes what a safetensors file means") {
  ScratchFolder folder;
  const auto writing = [](const char* text) { return [=](AtomicFile& to) { to.write(text); }; };
  AtomicFile file(folder / "good");
  write_safetensors(file,
                    {{"a", DType::u8, {3}, writing("abc")}, {"b", DType::i16, {1}, writing("de")}},
                    {{"step", "7"}});
  file.commit();
  const std::string good = folder.read("good");
  CHECK(SafetensorsReader(folder / "good").metadata().size() == 1);

  const std::size_t key = good.find("koila.checksum");
  const std::size_t padding = good.rfind('}') + 1;
  for (std::size_t byte = 0; byte < good.size(); ++byte) {
    // Under another key the checksum is passed over, and all else is whole.
    if ((byte >= key && byte < key + 14) || (byte >= padding && good[byte] == ' ')) continue;
    for (const unsigned bit : {1U, 4U, 32U}) {
      std::string bad = good;
      bad[byte] = static_cast<char>(static_cast<unsigned char>(bad[byte]) ^ bit);
      CHECK_THROWS_AS(SafetensorsReader(folder.write("bad", bad)), Error);
    }
  }
}

}  // namespace
}  // namespace koila
