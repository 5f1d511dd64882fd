#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "koila/compiler.h"

namespace koila {

struct VerifyOptions {
  std::filesystem::path model;
  std::filesystem::path plan;        // empty: the model is compiled
  std::string whole_budget = "70%";  // the rest is for the results that are compared
  std::optional<double> tolerance;
  CompileOptions compile;
  bool tf32 = false;
};

/// Runs a step chunked and whole, and prints how they differ. Throws Error if they disagree, or if
/// the chunked step took more memory than was planned.
void verify_model(const VerifyOptions& options);

}  // namespace koila
