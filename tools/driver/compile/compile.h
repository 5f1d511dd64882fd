#pragma once

// From files and the user's words to a plan: all that koilac does.

#include <filesystem>
#include <vector>

#include "koila/compiler.h"
#include "passes/pipeline.h"
#include "runtime/support/budget.h"

namespace koila {

struct Compilation : Compiled {
  Budget budget;
  std::vector<std::filesystem::path> sources;  // every file that was read
};

/// Throws UsageError for a misspelt option, BudgetError below the floor, and Error for the rest.
Compilation compile(const std::filesystem::path& model, const CompileOptions& options);

/// "model.plan.json" has its weights in "model.plan.weights.safetensors".
std::filesystem::path weights_path(const std::filesystem::path& plan);

/// Writes the plan and its weights, for each stage. No file is replaced until all are complete,
/// and none of the sources at all.
void write_plan(const std::filesystem::path& path, const Compilation& compiled);

}  // namespace koila
