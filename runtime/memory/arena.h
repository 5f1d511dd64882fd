#pragma once

#include <cstddef>
#include <map>
#include <utility>

#include "runtime/memory/free_list.h"

namespace koila {

/// A best-fit allocator over reserved address space. Freed pages stay resident, and so warm, until
/// `limit_idle` gives them back. A hole that nothing fits thus costs page faults, never memory.
/// It is not thread-safe.
class Arena {
 public:
  /// `expected_bytes` is the most that will be in use. It sizes the reservations and caps nothing.
  explicit Arena(std::size_t expected_bytes);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  /// `bytes` is a positive multiple of 64. Returns null if the system has no address space left.
  std::byte* allocate(std::size_t bytes);
  void free(std::byte* block, std::size_t bytes);

  /// What may be resident but is in no block.
  [[nodiscard]] std::size_t idle_bytes() const { return resident_ - used_; }
  /// Gives back whole free pages until at most `bytes` are idle, or none is left.
  void limit_idle(std::size_t bytes);
  /// Gives back every free page, and the address space of empty segments.
  void trim();

 private:
  /// Ranges by their first byte, with their lengths.
  using Ranges = std::map<std::byte*, std::size_t>;

  struct Segment {
    std::size_t bytes = 0;
    std::size_t touched = 0;  // no page from here on has ever been resident
    bool huge = false;        // whether that untouched part gets huge pages
  };

  bool add_segment(std::size_t bytes);
  void drop_empty_segments();
  std::pair<std::byte* const, Segment>& segment_of(std::byte* address);
  void mark_resident(std::byte* start, std::size_t bytes);
  /// Removes whole pages from `given_back_`, and returns how many bytes of them it held.
  std::size_t take_back(std::byte* start, std::byte* end);
  void give_back(std::byte* start, std::byte* end, std::size_t idle_limit);

  std::size_t expected_bytes_;
  std::map<std::byte*, Segment> segments_;
  FreeList free_list_;
  Ranges given_back_;  // pages below a segment's `touched` that are not resident
  std::size_t used_ = 0;
  std::size_t resident_ = 0;
};

}  // namespace koila
