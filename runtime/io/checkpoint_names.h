#pragma once

#include <string_view>

namespace koila {

/// A checkpoint has each weight under its own name, and may have a trainer's tensors beside them.
inline bool is_optimizer_state(std::string_view name) { return name.starts_with("optimizer/"); }

}  // namespace koila
