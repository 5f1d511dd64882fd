#include "runtime/io/zip.h"

#include <algorithm>
#include <string_view>
#include <utility>

#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::int64_t kEndBytes = 22;
constexpr std::int64_t kLocatorBytes = 20;
constexpr std::int64_t kLongestComment = 65'535;
constexpr std::int64_t kInZip64 = 0xffff'ffff;  // the number is in the member's extra field
constexpr std::int64_t kDeflate = 8;

/// A little-endian number of a record.
std::int64_t zip_field(std::string_view record, std::size_t at, std::size_t bytes) {
  std::int64_t number = -1;
  if (at + bytes <= record.size()) {
    number = 0;
    record.copy(reinterpret_cast<char*>(&number), bytes, at);
  }
  if (number < 0) fail("its directory is damaged");
  return number;
}

std::string zip_record(const InputFile& file, std::int64_t offset, std::int64_t bytes,
                       std::string_view signature) {
  std::string record = file.text(offset, bytes);
  if (!record.starts_with(signature)) fail("its directory is damaged");
  return record;
}

/// Where the directory starts, and how many members it lists.
std::pair<std::int64_t, std::int64_t> find_directory(const InputFile& file) {
  const std::int64_t length = std::min(file.size(), kLocatorBytes + kEndBytes + kLongestComment);
  const std::string tail = file.text(file.size() - length, length);
  const std::size_t end = tail.rfind("PK\5\6", std::max<std::int64_t>(length - kEndBytes, 0));
  if (end == std::string::npos) fail("it is cut short");
  if (end < kLocatorBytes || tail.compare(end - kLocatorBytes, 4, "PK\6\7") != 0)
    return {zip_field(tail, end + 16, 4), zip_field(tail, end + 10, 2)};
  const std::string wide =
      zip_record(file, zip_field(tail, end - kLocatorBytes + 8, 8), 56, "PK\6\6");
  return {zip_field(wide, 48, 8), zip_field(wide, 32, 8)};
}

ZipMember read_member(const InputFile& file, std::string_view record, std::string_view extra) {
  const std::int64_t method = zip_field(record, 10, 2);
  if (zip_field(record, 8, 2) % 2 != 0 || (method != 0 && method != kDeflate))
    fail("it is encrypted, or compressed in a way that NumPy and PyTorch do not use");
  ZipMember member{.offset = zip_field(record, 42, 4),
                   .stored_bytes = zip_field(record, 20, 4),
                   .bytes = zip_field(record, 24, 4),
                   .deflated = method == kDeflate,
                   .crc = static_cast<std::uint32_t>(zip_field(record, 16, 4))};
  std::size_t at = 0;
  while (at + 4 <= extra.size() && zip_field(extra, at, 2) != 1)
    at += 4 + zip_field(extra, at + 2, 2);
  at += 4;
  for (std::int64_t* number : {&member.bytes, &member.stored_bytes, &member.offset}) {
    if (*number == kInZip64) *number = zip_field(extra, std::exchange(at, at + 8), 8);
  }
  const std::string local = zip_record(file, member.offset, 30, "PK\3\4");
  member.offset += 30 + zip_field(local, 26, 2) + zip_field(local, 28, 2);
  if (member.stored_bytes > file.size() - member.offset ||
      (!member.deflated && member.bytes != member.stored_bytes)) {
    fail("its directory is damaged");
  }
  return member;
}

}  // namespace

ZipDirectory read_zip_directory(const InputFile& file) {
  ZipDirectory directory;
  for (auto [at, count] = find_directory(file); count > 0; --count) {
    const std::string record = zip_record(file, at, 46, "PK\1\2");
    const std::string name = file.text(at += 46, zip_field(record, 28, 2));
    const std::string extra = file.text(at += std::ssize(name), zip_field(record, 30, 2));
    at += std::ssize(extra) + zip_field(record, 32, 2);
    directory[name] = read_member(file, record, extra);
  }
  return directory;
}

}  // namespace koila
