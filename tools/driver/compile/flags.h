#pragma once

// Reads the values of koilac's flags.

#include "compiler/import/load_model.h"
#include "tools/driver/compile/compile.h"
#include "tools/driver/usage_error.h"

namespace koila {

/// --dim NAME=LEAST..MOST. The plan is made for the most.
struct DimRange {
  std::string name;
  std::int64_t least = 0;
  std::int64_t most = 0;
};

std::vector<DimRange> read_dims(const CompileOptions& options);
/// All but the example's types.
ImportOptions read_import_options(const CompileOptions& options);
/// All but the budget's size, the target's type and the default optimiser.
PlanOptions read_plan_options(const CompileOptions& options);

}  // namespace koila
