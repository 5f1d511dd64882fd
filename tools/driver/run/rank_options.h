#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace koila {

struct RankOptions {
  std::int64_t timeout = 600;  // seconds
  std::filesystem::path store;
  std::vector<std::int64_t> shares;  // a weight for each rank; by default they are equal
  bool tf32 = false;
};

}  // namespace koila
