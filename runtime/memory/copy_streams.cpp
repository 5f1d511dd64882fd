#include "runtime/memory/copy_streams.h"

#include <algorithm>
#include <cstring>

namespace koila {

void copy_part(const Transfer& transfer, std::int64_t first, std::span<std::byte> staged) {
  const StridedBytes& strided = transfer.strided;
  std::int64_t low = INT64_MAX;  // around what has been touched and not yet evicted
  std::int64_t high = 0;
  for (std::int64_t done = 0; done < std::ssize(staged);) {
    const std::int64_t within = (first + done) % strided.run;
    const std::int64_t place = strided.start_of((first + done) / strided.run) + within;
    const std::int64_t bytes =
        std::min({strided.run - within, std::ssize(staged) - done, HostBytes::kSlab});
    if (transfer.direction == Direction::fetch) {
      std::memcpy(&staged[done], transfer.host.data() + place, bytes);
    } else {
      std::memcpy(transfer.host.data() + place, &staged[done], bytes);
    }
    done += bytes;
    low = std::min(low, place);
    high = std::max(high, place + bytes);
    if (high - low >= HostBytes::kSlab || done == std::ssize(staged)) {
      transfer.host.evict(low, high);
      low = INT64_MAX;
      high = 0;
    }
  }
}

}  // namespace koila
