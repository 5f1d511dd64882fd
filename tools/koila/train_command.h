#pragma once

#include <CLI/CLI.hpp>

namespace koila {

/// Adds `train`, which runs when the arguments are parsed, and throws Error on bad input.
void add_train_command(CLI::App& app);

}  // namespace koila
