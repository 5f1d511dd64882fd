#pragma once

#include <ostream>

#include "tools/driver/compile/compile.h"

namespace koila {

/// The few lines that koilac prints of a new plan.
void print_summary(std::ostream& out, const Compilation& compilation,
                   const std::filesystem::path& written);

}  // namespace koila
