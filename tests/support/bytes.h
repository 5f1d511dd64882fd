#pragma once

#include <cstdint>

namespace koila {

constexpr std::int64_t kMiB = 1 << 20;

}  // namespace koila
