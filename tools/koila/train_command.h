#pragma once

#include <CLI/CLI.hpp>

namespace koila {

constexpr const char* kSourceHelp =
    "A safetensors, .npy, .npz or .pt file, a folder of them, or INPUT=FILE; repeatable";

/// Adds `train`, which runs when the arguments are parsed, and throws Error on bad input.
void add_train_command(CLI::App& app);

}  // namespace koila
