#pragma once

// A program whose sizes or branches depend on the data has parts, which run before it. Each takes
// the model's inputs, and chooses its own schedule and chunks. An output of a part is one of these:
//
// - a size: one i64, which is the value of a symbol from then on;
// - the condition: one i64, which chooses the next part;
// - a tensor that later programs have as a carried buffer, of the same name and number of elements.
//   Each program up to its last reader lists it, so their peaks count it.

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/shape/size.h"

namespace koila {

constexpr std::string_view kDataSizePrefix = "$data";
constexpr std::string_view kCondition = "$condition";

inline bool is_data_size(std::string_view name) { return name.starts_with(kDataSizePrefix); }

inline bool has_data_size(const Size& size) {
  return std::ranges::any_of(size.symbols(), [](Symbol one) { return is_data_size(one.name()); });
}

/// The symbol that an output of a part sets. Its name goes on to say where the size comes from.
inline std::optional<Symbol> symbol_set_by(std::string_view output) {
  if (!is_data_size(output)) return std::nullopt;
  return Symbol(output.substr(0, output.find(' ')));
}

}  // namespace koila
