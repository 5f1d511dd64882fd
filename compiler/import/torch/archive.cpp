#include "compiler/import/torch/archive.h"

#include <cstdint>
#include <cstring>

#include "runtime/support/fail.h"

namespace koila {
namespace {

// Offsets and signatures are those of PKWARE's APPNOTE.TXT, section 4.3.
constexpr std::uint64_t kLocalHeader = 0x04034b50;
constexpr std::uint64_t kDirectoryEntry = 0x02014b50;
constexpr std::uint64_t kLocator64 = 0x07064b50;
constexpr std::uint64_t kInExtraField = 0xffffffff;

[[noreturn]] void damaged() {
  fail("it starts like a PyTorch file, but is cut short or damaged. Download or save it again");
}

std::string_view part(std::string_view bytes, std::uint64_t offset, std::uint64_t length) {
  if (offset > bytes.size() || length > bytes.size() - offset) damaged();
  return bytes.substr(offset, length);
}

std::uint64_t number(std::string_view bytes, std::uint64_t offset, std::size_t width) {
  std::uint64_t value = 0;
  std::memcpy(&value, part(bytes, offset, width).data(), width);
  return value;
}

std::string_view directory_of(std::string_view file) {
  const std::size_t end = file.rfind("PK\5\6");
  if (end == std::string_view::npos) damaged();
  if (end < 20 || number(file, end - 20, 4) != kLocator64) {
    return part(file, number(file, end + 16, 4), number(file, end + 12, 4));
  }
  const std::string_view record = part(file, number(file, end - 12, 8), 56);
  return part(file, number(record, 48, 8), number(record, 40, 8));
}

/// The field that holds those of an entry's numbers that pass 32 bits.
std::string_view wide_numbers(std::string_view extra) {
  while (extra.size() >= 4) {
    const std::string_view field = part(extra, 4, number(extra, 2, 2));
    if (number(extra, 0, 2) == 1) return field;
    extra.remove_prefix(4 + field.size());
  }
  return {};
}

}  // namespace

Archive::Archive(const Blob& file) {
  const std::string_view bytes = text_of(file);
  for (std::string_view rest = directory_of(bytes); !rest.empty();) {
    if (number(rest, 0, 4) != kDirectoryEntry) damaged();
    const std::string_view name = part(rest, 46, number(rest, 28, 2));
    const std::string_view extra = part(rest, 46 + name.size(), number(rest, 30, 2));
    std::string_view wide = wide_numbers(extra);
    const auto field = [&](std::uint64_t offset) {
      if (number(rest, offset, 4) != kInExtraField) return number(rest, offset, 4);
      const std::uint64_t value = number(wide, 0, 8);
      wide.remove_prefix(8);
      return value;
    };
    field(24);  // the inflated size, which comes first among the wide numbers
    const std::uint64_t size = field(20);
    const std::uint64_t offset = field(42);
    const std::string_view header = part(bytes, offset, 30);
    if (number(header, 0, 4) != kLocalHeader) damaged();
    const std::string_view data =
        part(bytes, offset + 30 + number(header, 26, 2) + number(header, 28, 2), size);
    std::optional<Blob>& entry = entries_[std::string(name.substr(name.find('/') + 1))];
    if (number(rest, 10, 2) == 0) entry = Blob{std::as_bytes(std::span(data)), file.owner};
    rest.remove_prefix(part(rest, 0, 46 + name.size() + extra.size() + number(rest, 32, 2)).size());
  }
}

Blob Archive::read(const std::string& name) const {
  if (!has(name)) fail("the archive lacks ", name);
  if (!entries_.at(name))
    fail("the archive's ", name, " is compressed: use the file as PyTorch saved it");
  return *entries_.at(name);
}

}  // namespace koila
