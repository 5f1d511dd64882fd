#pragma once

#include <CLI/CLI.hpp>

namespace koila {

/// Adds `export`, which runs when the arguments are parsed, and throws Error on bad input.
void add_export_command(CLI::App& app);

}  // namespace koila
