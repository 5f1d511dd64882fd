#pragma once

// A pickle as a description. What it would import or call is only named, so no code runs.

#include <cstdint>
#include <deque>
#include <string_view>
#include <vector>

namespace koila {

struct Pickled {
  enum class Kind : std::uint8_t { other, integer, text, sequence, dict, global, call, persistent };
  Kind kind = Kind::other;
  std::int64_t integer = 0;
  std::string_view text;
  /// A global's module and name, a call's function and arguments, or a persistent object's id.
  std::vector<const Pickled*> items;
  /// Keys and values in turn. A call has them if it made a kind of dictionary.
  std::vector<const Pickled*> entries;

  /// Throws Error if there is none.
  [[nodiscard]] const Pickled& operator[](std::size_t index) const;
};

/// Takes the binary protocols, 2 to 5. The result lives in `objects`, and refers to `bytes`.
const Pickled& parse_pickle(std::string_view bytes, std::deque<Pickled>& objects);

}  // namespace koila
