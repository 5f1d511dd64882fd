#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "koila/compiler.h"

namespace koila {

/// The arguments of koilac with no subcommand.
struct CompileCommand {
  std::filesystem::path model;
  std::filesystem::path plan;
  std::string print_after;
  CompileOptions options;
};

/// What `print_after` may be.
std::vector<std::string> printable_passes();

/// Writes the plan, and prints its summary.
void run(CompileCommand command);

}  // namespace koila
