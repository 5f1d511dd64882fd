#pragma once

#include <cstdint>
#include <string>

namespace koila {

/// To three figures, for people: "731 MiB", "1.5 GiB", "12 B".
std::string format_bytes(std::int64_t bytes);

/// A value for --budget that is at least `bytes` and at most 1% or 1 KiB more: "731MiB".
std::string budget_flag_for(std::int64_t bytes);

}  // namespace koila
