#pragma once

#include <string_view>

#include "compiler/ir/text.h"

namespace koila {

/// Reads the text that `to_text` writes, in which a node's types and source may be left out.
/// Throws Error, with the line.
Graph parse_graph(std::string_view text);

}  // namespace koila
