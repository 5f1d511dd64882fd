#pragma once

#include <CLI/CLI.hpp>

namespace koila {

/// Adds `inspect`, which runs when the arguments are parsed, and throws Error on bad input.
void add_inspect_command(CLI::App& app);

}  // namespace koila
