#pragma once

#include "tools/driver/compile/compile.h"

namespace koila {

/// compile(), whose refusal of a budget also says what --spill would do, if it would help.
Compilation compile_or_advise(const std::filesystem::path& model, const CompileOptions& options);

}  // namespace koila
