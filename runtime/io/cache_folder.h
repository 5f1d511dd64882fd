#pragma once

#include <filesystem>
#include <string_view>

namespace koila {

/// `name` in $KOILA_CACHE_DIR, or else in the user's cache. Empty if the user has none.
std::filesystem::path cache_folder(std::string_view name);

}  // namespace koila
