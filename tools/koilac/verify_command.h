#pragma once

#include <CLI/CLI.hpp>

namespace koila {

/// Adds `verify`, which runs when the arguments are parsed, and throws Error on bad input.
void add_verify_command(CLI::App& app);

}  // namespace koila
