#include "runtime/support/printable.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <iomanip>
#include <optional>
#include <string_view>
#include <utility>

#include "runtime/support/fail.h"

namespace koila {
namespace {

struct Character {
  std::optional<std::uint32_t> code;  // none for a byte that is not UTF-8
  std::size_t bytes = 1;
};

Character first_character(std::string_view text) {
  constexpr std::array<std::uint32_t, 5> kLeast{0, 0, 0x80, 0x800, 0x10000};  // by length
  const auto lead = static_cast<unsigned char>(text[0]);
  const std::size_t bytes = std::countl_one(lead);
  if (bytes == 0) return {lead};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return {};
  std::uint32_t code = lead & (0x7fU >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    const auto byte = static_cast<unsigned char>(next);
    if (std::countl_one(byte) != 1) return {};
    code = (code << 6U) | (byte & 0x3fU);
  }
  const bool surrogate = code >= 0xd800 && code <= 0xdfff;
  if (code < kLeast.at(bytes) || code > 0x10ffff || surrogate) return {};
  return {code, bytes};
}

bool is_obeyed(std::uint32_t code) {
  // C0; DEL and C1; then Unicode's Bidi_Control, with the line and paragraph separators.
  constexpr std::array<std::pair<std::uint32_t, std::uint32_t>, 6> kRanges{{{0, 0x1f},
                                                                            {0x7f, 0x9f},
                                                                            {0x61c, 0x61c},
                                                                            {0x200e, 0x200f},
                                                                            {0x2028, 0x202e},
                                                                            {0x2066, 0x2069}}};
  return std::ranges::any_of(
      kRanges, [code](const auto& range) { return code >= range.first && code <= range.second; });
}

template <class Replace>
std::string replaced(std::string_view text, const Replace& replace) {
  std::string safe;
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    if (code && !is_obeyed(*code)) {
      safe += text.substr(0, bytes);
    } else {
      safe += replace(code.value_or(0xfffd));
    }
    text.remove_prefix(bytes);
  }
  return safe;
}

std::string escaped(std::uint32_t code) {
  return code == '\n' ? "\n" : concat("\\u", std::hex, std::setfill('0'), std::setw(4), code);
}

}  // namespace

std::string printable(const std::string& name) {
  return replaced(name, [](std::uint32_t /*code*/) { return '?'; });
}

PrintableStream::PrintableStream(std::ostream& stream)
    : stream_(&stream), target_(stream.rdbuf(this)) {}

PrintableStream::~PrintableStream() {
  pass_on(pending_.size());
  stream_->rdbuf(target_);
}

bool PrintableStream::pass_on(std::size_t count) {
  const std::string safe = replaced(std::string_view(pending_).substr(0, count), escaped);
  pending_.erase(0, count);
  return target_->sputn(safe.data(), std::ssize(safe)) == std::ssize(safe);
}

std::streamsize PrintableStream::xsputn(const char* text, std::streamsize count) {
  const std::scoped_lock lock(mutex_);
  const std::string_view added(text, count);
  const std::size_t before = pending_.size();
  pending_ += added;
  // A character may come in two writes, and never lies across a newline.
  const std::size_t newline = added.rfind('\n');
  return newline == std::string_view::npos || pass_on(before + newline + 1) ? count : 0;
}

PrintableStream::int_type PrintableStream::overflow(int_type character) {
  if (character == traits_type::eof()) return traits_type::not_eof(character);
  const char one = traits_type::to_char_type(character);
  return xsputn(&one, 1) == 1 ? character : traits_type::eof();
}

int PrintableStream::sync() { return target_->pubsync(); }

}  // namespace koila
