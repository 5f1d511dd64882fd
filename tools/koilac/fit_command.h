#pragma once

#include <CLI/CLI.hpp>

namespace koila {

/// Adds `fit`, which runs when the arguments are parsed, and throws Error on bad input.
void add_fit_command(CLI::App& app);

}  // namespace koila
