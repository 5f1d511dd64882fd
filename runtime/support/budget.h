#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "runtime/support/free_memory.h"

namespace koila {

struct Budget {
  std::int64_t bytes = 0;
  std::string origin;     // "as given", or "90% of 22.1 GiB available (MemAvailable)"
  bool relative = false;  // "auto" or a percentage, which is resolved again at load
};

/// Reads a value of --budget: "auto" (90%), a percentage of the free memory, or a size. kB, MB, GB
/// and TB are powers of 1000; KiB, MiB, GiB, TiB and a lone k, m, g or t are powers of 1024. Case
/// does not matter. `free_memory` is called only for a relative budget.
Budget resolve_budget(std::string_view text, const std::function<FreeMemory()>& free_memory);

/// What resolve_budget would say of a misspelt budget, or nothing. It looks at no device.
std::string budget_problem(const std::string& text);

}  // namespace koila
