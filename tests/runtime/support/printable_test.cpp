#include "runtime/support/printable.h"

#include <doctest/doctest.h>

#include <nlohmann/json.hpp>
#include <sstream>

namespace koila {
namespace {

TEST_CASE("a name keeps its letters, and loses what a terminal obeys") {
  CHECK(printable("größe/重み/🙂") == "größe/重み/🙂");
  CHECK(printable("a\x1b[2J\r\n\t\x7f") == "a?[2J????");
  CHECK(printable("\xc2\x9bK") == "?K");                    // C1's CSI
  for (const char last : {'\x8e', '\xa8', '\xaa', '\xae'})  // U+200E, U+2028, U+202A and U+202E
    CHECK(printable(std::string("\xe2\x80") + last) == "?");
  CHECK(printable("\x9bK") == "?K");          // the same as a bare byte
  CHECK(printable("\xc0\x9b") == "??");       // ESC, too long
  CHECK(printable("\xed\xa0\x80") == "???");  // a surrogate
  CHECK(printable("\xe9\x87") == "??");       // cut short
}

TEST_CASE("a printable stream escapes whole characters, and is given back") {
  std::ostringstream text;
  std::ostream& out = text;
  {
    const PrintableStream guard(out);
    out << "a\x1b\n" << '\xc3' << std::flush << '\xa9' << '\xc2' << '\x9b' << "\xff\n" << 7;
    CHECK(text.str() == "a\\u001b\né\\u009b\\ufffd\n");
  }
  out << '\t';
  CHECK(text.str().ends_with("\n7\t"));
}

TEST_CASE("JSON means the same after a printable stream") {
  const nlohmann::json json{{"name", "\x1b\x7f\xc2\x9b\xe2\x80\x8f\\"}};
  std::ostringstream text;
  {
    const PrintableStream guard(text);
    text << json.dump();
  }
  CHECK(text.str() == R"({"name":"\u001b\u007f\u009b\u200f\\"})");
  CHECK(nlohmann::json::parse(text.str()) == json);
}

}  // namespace
}  // namespace koila
