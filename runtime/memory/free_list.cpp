#include "runtime/memory/free_list.h"

#include <iterator>

namespace koila {

void FreeList::add(std::byte* start, std::size_t bytes) {
  by_start_.emplace(start, bytes);
  by_size_.emplace(bytes, start);
}

void FreeList::remove(ByStart::iterator hole) {
  by_size_.erase({hole->second, hole->first});
  by_start_.erase(hole);
}

void FreeList::add_segment(std::byte* start, std::size_t bytes) {
  segments_.insert(start);
  add(start, bytes);
}

bool FreeList::remove_segment(std::byte* start, std::size_t bytes) {
  const auto hole = by_start_.find(start);
  if (hole == by_start_.end() || hole->second != bytes) return false;
  remove(hole);
  segments_.erase(start);
  return true;
}

std::byte* FreeList::take(std::size_t bytes) {
  const auto best = by_size_.lower_bound({bytes, nullptr});
  if (best == by_size_.end()) return nullptr;
  const auto [size, block] = *best;
  remove(by_start_.find(block));
  if (size > bytes) add(block + bytes, size - bytes);
  return block;
}

void FreeList::give(std::byte* block, std::size_t bytes) {
  std::byte* end = block + bytes;
  if (const auto next = by_start_.find(end); next != by_start_.end() && !segments_.contains(end)) {
    end += next->second;
    remove(next);
  }
  if (auto previous = by_start_.lower_bound(block); previous != by_start_.begin()) {
    --previous;
    if (previous->first + previous->second == block && !segments_.contains(block)) {
      block = previous->first;
      remove(previous);
    }
  }
  add(block, static_cast<std::size_t>(end - block));
}

}  // namespace koila
