#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "koila/compiler.h"

namespace koila {

struct Plan;

/// The arguments of koilac with no subcommand.
struct CompileCommand {
  std::filesystem::path model;
  std::filesystem::path plan;
  std::string print_after;
  CompileOptions options;
};

/// What `print_after` may be.
std::vector<std::string> printable_passes();

/// Writes the plan, and prints its summary. `calibrate` comes between: it runs kernels, which
/// the compiler cannot.
void run(CompileCommand command, void (*calibrate)(const Plan&));

}  // namespace koila
