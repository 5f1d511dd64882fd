#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <utility>

namespace koila {

/// The free ranges of some address space, from which blocks are cut by best fit.
class FreeList {
 public:
  /// Lengths with their first bytes, from the shortest.
  using BySize = std::set<std::pair<std::size_t, std::byte*>>;

  /// New address space. No hole ever spans two segments, though they may be neighbours.
  void add_segment(std::byte* start, std::size_t bytes);
  /// False, with nothing done, unless all of it is free.
  bool remove_segment(std::byte* start, std::size_t bytes);

  /// Cuts a block from the start of the shortest hole that is long enough. Null if none is.
  std::byte* take(std::size_t bytes);
  void give(std::byte* block, std::size_t bytes);

  [[nodiscard]] const BySize& by_size() const { return by_size_; }

 private:
  using ByStart = std::map<std::byte*, std::size_t>;

  void add(std::byte* start, std::size_t bytes);
  void remove(ByStart::iterator hole);

  std::set<std::byte*> segments_;
  ByStart by_start_;
  BySize by_size_;
};

}  // namespace koila
