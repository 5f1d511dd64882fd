#include "runtime/memory/arena.h"

#include <doctest/doctest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <span>
#include <vector>

namespace koila {
namespace {

constexpr std::size_t kMebibyte = std::size_t{1} << 20U;

/// As the kernel sees it. `start` is the start of a page.
std::size_t resident_bytes(std::byte* start, std::size_t bytes) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  std::vector<unsigned char> pages((bytes + page - 1) / page);
  REQUIRE(mincore(start, bytes, pages.data()) == 0);
  return page * std::ranges::count_if(pages, [](unsigned char flags) { return (flags & 1U) != 0; });
}

std::span<std::byte> filled(Arena& arena, std::size_t bytes, std::byte value) {
  const std::span block(arena.allocate(bytes), bytes);
  std::ranges::fill(block, value);
  return block;
}

TEST_CASE("the arena takes the smallest hole that fits, and joins neighbours") {
  Arena arena(8 * kMebibyte);
  std::byte* a = arena.allocate(4096);
  std::byte* b = arena.allocate(64);
  std::byte* c = arena.allocate(1024);
  arena.allocate(64);
  arena.free(a, 4096);
  arena.free(c, 1024);
  CHECK(arena.allocate(1024) == c);
  arena.free(c, 1024);
  arena.free(b, 64);
  CHECK(arena.allocate(4096 + 64 + 1024) == a);
}

TEST_CASE("freed pages stay warm until they are given back") {
  Arena arena(16 * kMebibyte);
  const auto first = filled(arena, 3 * kMebibyte, std::byte{1});
  filled(arena, kMebibyte, std::byte{2});
  arena.free(first.data(), first.size());
  CHECK(resident_bytes(first.data(), 4 * kMebibyte) == 4 * kMebibyte);
  arena.limit_idle(kMebibyte);
  CHECK(arena.idle_bytes() == kMebibyte);
  CHECK(resident_bytes(first.data(), 4 * kMebibyte) == 2 * kMebibyte);
  arena.trim();
  CHECK(resident_bytes(first.data(), 4 * kMebibyte) == kMebibyte);
}

TEST_CASE("the arena grows past what it expected") {
  Arena arena(kMebibyte);
  const auto small = filled(arena, 3 * kMebibyte, std::byte{1});
  const auto large = filled(arena, 9 * kMebibyte, std::byte{2});
  CHECK(std::ranges::count(small, std::byte{1}) == small.size());
  arena.free(small.data(), small.size());
  arena.free(large.data(), large.size());
  arena.trim();
  CHECK(arena.idle_bytes() == 0);
}

TEST_CASE("in any order of use, blocks keep their bytes and the count of pages is not too low") {
  for (const std::size_t expected :
       {32 * kMebibyte, 128 * kMebibyte}) {  // without and with huge pages
    Arena arena(expected);
    std::mt19937 random(7);
    std::vector<std::span<std::byte>> blocks{filled(arena, 64, std::byte{0})};
    std::byte* const base = blocks.front().data();
    std::size_t used = 64;
    for (int i = 1; i < 1500; ++i) {
      if (blocks.size() < 8 || (blocks.size() < 40 && random() % 2 == 0)) {
        const std::size_t bytes = 64 * (1 + (random() % 8000));
        blocks.push_back(filled(arena, bytes, static_cast<std::byte>(1 + (i % 255))));
        used += bytes;
      } else {
        std::swap(blocks[1 + (random() % (blocks.size() - 1))], blocks.back());
        const auto block = blocks.back();
        REQUIRE(block.front() != std::byte{0});
        REQUIRE(std::ranges::count(block, block.front()) == block.size());
        arena.free(block.data(), block.size());
        used -= block.size();
        blocks.pop_back();
      }
      const std::size_t limit = random() % (2 * kMebibyte);
      arena.limit_idle(limit);
      // Each block can pin part of a page at either end.
      REQUIRE(arena.idle_bytes() <= limit + (2 * blocks.size() * sysconf(_SC_PAGESIZE)));
      REQUIRE(resident_bytes(base, expected) <= used + arena.idle_bytes());
    }
  }
}

}  // namespace
}  // namespace koila
