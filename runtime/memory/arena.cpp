#include "runtime/memory/arena.h"

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <iterator>
#include <ranges>

namespace koila {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20U;
constexpr std::size_t kHugePage = 2 * kMiB;
constexpr std::size_t kSmallSegment = 4 * kMiB;
constexpr std::size_t kLargestReservation = std::size_t{1} << 38U;
/// In a smaller arena, rounding up to a huge page would be a visible share of the budget.
constexpr std::size_t kLeastForHugePages = 64 * kMiB;

std::size_t page_bytes() {
  static const auto bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

std::byte* align_down(std::byte* address, std::size_t unit) {
  return address - (std::bit_cast<std::uintptr_t>(address) % unit);
}

std::byte* align_up(std::byte* address, std::size_t unit) {
  return align_down(address + unit - 1, unit);
}

std::size_t length(const std::byte* start, const std::byte* end) {
  return static_cast<std::size_t>(end - start);
}

/// Under such a limit, address space that we reserve is memory that the host program cannot have.
bool address_space_is_limited() {
  return std::ranges::any_of(std::initializer_list{RLIMIT_AS, RLIMIT_DATA}, [](auto resource) {
    rlimit limit{};
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  });
}

std::byte* reserve(std::size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start == MAP_FAILED ? nullptr : static_cast<std::byte*>(start);
}

}  // namespace

Arena::Arena(std::size_t expected_bytes) : expected_bytes_(expected_bytes) {}

Arena::~Arena() {
  for (const auto& [start, segment] : segments_) {
    munmap(start, segment.bytes);
  }
}

bool Arena::add_segment(std::size_t bytes) {
  drop_empty_segments();
  const std::size_t least = round_up(std::max(bytes, kSmallSegment), page_bytes());
  // One roomy segment lets any two neighbouring holes join.
  const std::size_t roomy = round_up(std::min(expected_bytes_, kLargestReservation) * 2, kHugePage);
  std::size_t size = address_space_is_limited() ? least : std::max(least, roomy);
  std::byte* start = reserve(size);
  if (start == nullptr && size > least) {
    size = least;
    start = reserve(size);
  }
  if (start == nullptr) {
    return false;
  }
  const bool huge =
      expected_bytes_ >= kLeastForHugePages && madvise(start, size, MADV_HUGEPAGE) == 0;
  if (!huge) {
    madvise(start, size, MADV_NOHUGEPAGE);
  }
  segments_[start] = {.bytes = size, .touched = 0, .huge = huge};
  free_list_.add_segment(start, size);
  return true;
}

void Arena::drop_empty_segments() {
  for (auto entry = segments_.begin(); entry != segments_.end();) {
    const auto [start, segment] = *entry;
    if (!free_list_.remove_segment(start, segment.bytes)) {
      ++entry;
      continue;
    }
    resident_ -= segment.touched - take_back(start, start + segment.touched);
    munmap(start, segment.bytes);
    entry = segments_.erase(entry);
  }
}

std::pair<std::byte* const, Arena::Segment>& Arena::segment_of(std::byte* address) {
  return *std::prev(segments_.upper_bound(address));
}

std::byte* Arena::allocate(std::size_t bytes) {
  std::byte* start = free_list_.take(bytes);
  if (start == nullptr) {
    if (!add_segment(bytes)) {
      return nullptr;
    }
    start = free_list_.take(bytes);
  }
  used_ += bytes;
  mark_resident(start, bytes);
  return start;
}

void Arena::free(std::byte* block, std::size_t bytes) {
  used_ -= bytes;
  free_list_.give(block, bytes);
}

void Arena::mark_resident(std::byte* start, std::size_t bytes) {
  auto& [base, segment] = segment_of(start);
  std::byte* const reach = align_up(start + bytes, segment.huge ? kHugePage : page_bytes());
  const std::size_t touched = std::clamp(length(base, reach), segment.touched, segment.bytes);
  resident_ += touched - std::exchange(segment.touched, touched);
  resident_ += take_back(align_down(start, page_bytes()), align_up(start + bytes, page_bytes()));
}

std::size_t Arena::take_back(std::byte* start, std::byte* end) {
  std::size_t taken = 0;
  auto range = given_back_.lower_bound(start);
  if (range != given_back_.begin() && std::prev(range)->first + std::prev(range)->second > start) {
    --range;
  }
  while (range != given_back_.end() && range->first < end) {
    std::byte* const first = range->first;
    std::byte* const last = first + range->second;
    range = given_back_.erase(range);
    taken += length(std::max(first, start), std::min(last, end));
    if (first < start) {
      given_back_.emplace(first, length(first, start));
    }
    if (last > end) {
      given_back_.emplace(end, length(end, last));
    }
  }
  return taken;
}

/// Works down from the end, since blocks are cut from the start of a hole.
void Arena::give_back(std::byte* start, std::byte* end, std::size_t idle_limit) {
  const auto& [base, segment] = segment_of(start);
  std::byte* const first = align_up(start, page_bytes());
  std::byte* const last = std::min(align_down(end, page_bytes()), base + segment.touched);
  std::byte* cut = last;
  while (cut > first && idle_bytes() > idle_limit) {
    std::byte* resident_from = first;
    if (auto range = given_back_.lower_bound(cut); range != given_back_.begin()) {
      --range;
      if (range->first + range->second >= cut) {
        cut = std::max(range->first, first);
        continue;
      }
      resident_from = std::max(first, range->first + range->second);
    }
    const std::size_t bytes =
        std::min(length(resident_from, cut), round_up(idle_bytes() - idle_limit, page_bytes()));
    cut -= bytes;
    if (segment.huge) {
      // Or the kernel would fill these pages in again, to make huge ones.
      madvise(base, segment.touched, MADV_NOHUGEPAGE);
    }
    madvise(cut, bytes, MADV_DONTNEED);
    resident_ -= bytes;
  }
  if (cut < last) {
    take_back(cut, last);
    given_back_.emplace(cut, length(cut, last));
  }
}

void Arena::limit_idle(std::size_t bytes) {
  // Best fit comes to the largest holes last.
  for (const auto& [size, start] : std::views::reverse(free_list_.by_size())) {
    if (idle_bytes() <= bytes || size < page_bytes()) {
      return;
    }
    give_back(start, start + size, bytes);
  }
}

void Arena::trim() {
  drop_empty_segments();
  limit_idle(0);
}

}  // namespace koila
