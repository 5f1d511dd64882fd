#include "runtime/io/npy.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <string_view>
#include <utility>

#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::int64_t kMaxNpyHeaderBytes = 65'536;

constexpr std::array<std::pair<std::string_view, DType>, 9> kTypes{{{"<f4", DType::f32},
                                                                    {"<f8", DType::f64},
                                                                    {"<f2", DType::f16},
                                                                    {"<i8", DType::i64},
                                                                    {"<i4", DType::i32},
                                                                    {"<i2", DType::i16},
                                                                    {"|i1", DType::i8},
                                                                    {"|u1", DType::u8},
                                                                    {"|b1", DType::boolean}}};

std::string read_text(const InputFile& file, std::int64_t offset, std::int64_t length) {
  if (offset + length > file.size()) fail("it is cut short, inside its header");
  std::string text(length, ' ');
  file.read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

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

DType parse_type(std::string_view text) {
  for (const auto& [name, dtype] : kTypes) {
    if (name == text) return dtype;
  }
  fail("its type '", text,
       "' is not supported. Convert it with astype(), say to float32 or int32.");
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

TensorEntry parse(const InputFile& file) {
  if (file.size() == 0) fail("it is empty");
  const std::string start = read_text(file, 0, 8);
  if (start.starts_with("PK")) fail("it is an archive (.npz). Save each array with numpy.save.");
  if (!start.starts_with(kMagic)) fail("it is in another format");
  const int version = static_cast<unsigned char>(start[kMagic.size()]);
  if (version < 1 || version > 3) fail("its format version ", version, " is unknown");

  const int length_bytes = version == 1 ? 2 : 4;
  std::int64_t length = 0;
  file.read(8, std::as_writable_bytes(std::span(&length, 1)).first(length_bytes));
  if (length > kMaxNpyHeaderBytes)
    fail("its header is over the limit of ", kMaxNpyHeaderBytes, " bytes");
  std::string header = read_text(file, 8 + length_bytes, length);
  std::erase(header, ' ');

  TensorEntry entry{file.path().stem(), parse_type(field(header, "descr", "'", "'")),
                    parse_shape(field(header, "shape", "(", ")"))};
  if (field(header, "fortran_order", "", ",}") != "False") {
    fail("it is in Fortran order. Save numpy.ascontiguousarray() of it.");
  }
  entry.offset = 8 + length_bytes + length;
  entry.bytes = checked_bytes(entry.name, entry.dtype, entry.shape);
  if (entry.bytes != file.size() - entry.offset) {
    fail("its shape needs ", entry.bytes, " bytes, and it has ", file.size() - entry.offset);
  }
  return entry;
}

}  // namespace

TensorEntry read_npy_header(const InputFile& file) {
  try {
    return parse(file);
  } catch (const Error& error) {
    fail("cannot read ", file.path().string(), " as a .npy file: ", error.what());
  }
}

}  // namespace koila
