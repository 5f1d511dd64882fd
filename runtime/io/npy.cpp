#include "runtime/io/npy.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <string_view>
#include <utility>

#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::int64_t kMaxNpyHeaderBytes = 65'536;

/// The header is a Python dict. This is the text from `opening`, which follows 'KEY':, to
/// `closing`.
std::string_view field(std::string_view header, const char* key, std::string_view opening,
                       const char* closing) {
  const std::string start = concat("'", key, "':", opening);
  const std::size_t found = header.find(start);
  if (found != std::string_view::npos) {
    header.remove_prefix(found + start.size());
    const std::size_t end = header.find_first_of(closing);
    if (end != std::string_view::npos) return header.substr(0, end);
  }
  fail("its header has no plain '", key, "'");
}

NumberType parse_type(std::string_view text) {
  using enum NumberType::Kind;
  static const std::map<std::string_view, NumberType> kNpyTypes{
      {"f2", {floating, 2}},         {"f4", {floating, 4}},         {"f8", {floating, 8}},
      {"f16", {floating, 16}},       {"i1", {integer, 1}},          {"i2", {integer, 2}},
      {"i4", {integer, 4}},          {"i8", {integer, 8}},          {"u1", {unsigned_integer, 1}},
      {"u2", {unsigned_integer, 2}}, {"u4", {unsigned_integer, 4}}, {"u8", {unsigned_integer, 8}},
      {"b1", {boolean, 1}}};
  const auto found =
      text.find_first_of("<>|=") == 0 ? kNpyTypes.find(text.substr(1)) : kNpyTypes.end();
  if (found == kNpyTypes.end())
    fail("its type '", text, "' is not one of real numbers. Convert it with astype()");
  NumberType type = found->second;
  type.big_endian = text[0] == '>' && type.bytes > 1;
  return type;
}

std::vector<std::int64_t> parse_shape(std::string_view text) {
  std::vector<std::int64_t> shape;
  while (!text.empty()) {
    const std::string item(text.substr(0, text.find(',')));
    const char* end = item.data() + item.size();
    const auto [rest, error] = std::from_chars(item.data(), end, shape.emplace_back());
    if (error != std::errc() || rest != end) fail("'", item, "' in its shape is not a size");
    text.remove_prefix(std::min(item.size() + 1, text.size()));
  }
  return shape;
}

}  // namespace

StoredArray read_npy_header(const InputFile& file, std::int64_t offset, std::int64_t bytes) {
  if (bytes == 0) fail("it is empty");
  const std::int64_t end = offset + bytes;
  const auto next = [&](std::int64_t length) {
    if (length > end - offset) fail("it is cut short, inside its header");
    return file.text(std::exchange(offset, offset + length), length);
  };
  const std::string start = next(8);
  if (!start.starts_with(kNpyMagic)) fail("it is not a .npy file");
  const int version = static_cast<unsigned char>(start[kNpyMagic.size()]);
  if (version < 1 || version > 3) fail("its format version ", version, " is unknown");

  std::int64_t length = 0;
  next(version == 1 ? 2 : 4).copy(reinterpret_cast<char*>(&length), sizeof(length));
  if (length > kMaxNpyHeaderBytes)
    fail("its header is over the limit of ", kMaxNpyHeaderBytes, " bytes");
  std::string header = next(length);
  std::erase(header, ' ');

  const NumberType type = parse_type(field(header, "descr", "'", "'"));
  std::vector<std::int64_t> shape = parse_shape(field(header, "shape", "(", ")"));
  const std::string_view order = field(header, "fortran_order", "", ",}");
  if (order != "True" && order != "False") fail("its header has no plain 'fortran_order'");
  if (order == "True") std::ranges::reverse(shape);
  StoredArray array = contiguous_array(type, std::move(shape), offset);
  if (order == "True") {
    std::ranges::reverse(array.shape);
    std::ranges::reverse(array.strides);
  }
  if (array.bytes() != end - offset)
    fail("its shape needs ", array.bytes(), " bytes, and it has ", end - offset);
  return array;
}

}  // namespace koila
