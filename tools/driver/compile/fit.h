#pragma once

#include <filesystem>
#include <string>

#include "koila/compiler.h"

namespace koila {

struct FitOptions {
  std::filesystem::path model;
  std::string dim;
  bool json = false;
  CompileOptions compile;
};

/// Prints the largest `dim` that fits the budget, with chunking and without.
void find_fit(FitOptions options);

}  // namespace koila
