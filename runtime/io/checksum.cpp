#include "runtime/io/checksum.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <iomanip>
#include <vector>

#include "runtime/support/fail.h"

namespace koila {

struct Checksum::State {
  XXH3_state_t hash;
};

Checksum::Checksum() : state_(std::make_unique<State>()) { XXH3_64bits_reset(&state_->hash); }

Checksum::~Checksum() = default;

void Checksum::add(std::span<const std::byte> bytes) {
  XXH3_64bits_update(&state_->hash, bytes.data(), bytes.size());
}

void Checksum::add_field(std::string_view text) {
  constexpr std::byte kEnd{0};
  add(std::as_bytes(std::span(text)));
  add({&kEnd, 1});
}

std::string Checksum::text() const {
  return concat(std::hex, std::setfill('0'), std::setw(kDigits), XXH3_64bits_digest(&state_->hash));
}

std::string checksum_of(const InputFile& file, std::int64_t offset, std::int64_t bytes) {
  constexpr std::int64_t kPiece = std::int64_t{1} << 18;  // it stays in the processor's cache
  std::vector<std::byte> buffer(std::min(bytes, kPiece));
  Checksum sum;
  for (std::int64_t done = 0; done < bytes; done += kPiece) {
    const std::span piece = std::span(buffer).first(std::min(bytes - done, kPiece));
    file.read(offset + done, piece);
    sum.add(piece);
  }
  return sum.text();
}

}  // namespace koila
