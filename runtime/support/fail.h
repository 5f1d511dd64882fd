#pragma once

#include <sstream>
#include <string>

#include "koila/error.h"

namespace koila {

/// The parts, printed one after another.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

}  // namespace koila
