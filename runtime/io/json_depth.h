#pragma once

#include <string_view>

namespace koila {

/// It goes by the text, since the parser would build a value for each bracket, and copying or
/// destroying those recurses.
inline bool nests_deeper_than(int limit, std::string_view json) {
  bool quoted = false;
  for (std::size_t i = 0; i < json.size() && limit >= 0; ++i) {
    const char c = json[i];
    if (c == '"') quoted = !quoted;
    if (quoted && c == '\\') ++i;
    if (!quoted) limit += c == ']' || c == '}' ? 1 : c == '[' || c == '{' ? -1 : 0;
  }
  return limit < 0;
}

}  // namespace koila
