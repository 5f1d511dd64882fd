#include "tools/driver/train/sampled_digests.h"

#include <algorithm>
#include <vector>

#include "runtime/support/digest.h"
#include "runtime/support/fail.h"

namespace koila {

std::string sampled_digest(const Dataset& data) {
  constexpr std::int64_t kProbes = 64;
  std::uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (const Column& column : data.columns()) {
    const Shard& shard = column.shards()[0];  // version 1 took no more
    const std::int64_t bytes = shard.array.bytes();
    std::vector<std::byte> probe(std::min<std::int64_t>(bytes, 1024));
    for (std::int64_t i = 0; i <= kProbes; ++i) {
      shard.file->read(shard.array.offset + ((bytes - std::ssize(probe)) / kProbes * i), probe);
      for (const std::byte byte : probe)
        hash = (hash ^ static_cast<std::uint64_t>(byte)) * 0x100000001b3;
    }
  }
  return concat(data.describe(), "hash ", std::hex, hash);
}

std::string sampled_digest(const at::Tensor& weight) {
  const std::int64_t middle = weight.numel() / 2;
  const at::Tensor part = weight.view(-1).slice(0, middle, middle + 1024).cpu();
  std::string bytes(static_cast<const char*>(part.const_data_ptr()), part.nbytes());
  // The last element fills the last run of 64.
  const std::size_t element = part.element_size();
  while (bytes.size() % (64 * element) != 0) bytes += bytes.substr(bytes.size() - element);
  const auto shortened = [](const std::string& text) {
    return concat(std::hex, digest(text) & UINT32_MAX);
  };
  return shortened(shortened(bytes));
}

}  // namespace koila
