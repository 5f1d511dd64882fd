#pragma once

#include <filesystem>
#include <string>

namespace koila {

struct InspectOptions {
  std::filesystem::path plan;
  std::filesystem::path html;
  std::string budget;
  bool json = false;
};

/// Prints or writes the report of a plan's file.
void inspect(const InspectOptions& options);

}  // namespace koila
