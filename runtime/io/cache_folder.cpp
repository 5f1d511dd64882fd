#include "runtime/io/cache_folder.h"

#include <cstdlib>

namespace koila {

std::filesystem::path cache_folder(std::string_view name) {
  const auto named_by = [](const char* variable) -> std::filesystem::path {
    const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): read only
    return value == nullptr ? "" : value;
  };
  if (const auto own = named_by("KOILA_CACHE_DIR"); !own.empty()) return own / name;
  if (const auto cache = named_by("XDG_CACHE_HOME"); cache.is_absolute())
    return cache / "koila" / name;
  const auto home = named_by("HOME");
  return home.empty() ? home : home / ".cache" / "koila" / name;
}

}  // namespace koila
