#pragma once

#include <CLI/CLI.hpp>

#include "koila/compiler.h"

namespace koila {

/// The flags that say how a model is compiled. `options` must outlive the parse.
void add_compile_options(CLI::App& app, CompileOptions& options);

}  // namespace koila
