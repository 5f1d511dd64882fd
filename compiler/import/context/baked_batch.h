#pragma once

// An exporter writes `len(x)` as a plain number, which is wrong for every other batch. Nothing
// marks such a number, so a file keeps its batch size if it has one that could be.

#include <cstdint>
#include <optional>
#include <string>

#include "compiler/import/context/import_context.h"

namespace koila {

/// Of a file with fixed sizes, which has `batch` in the place of `exported`. Says where the number
/// is.
std::optional<std::string> find_baked_batch(ImportContext& context, Symbol batch,
                                            std::int64_t exported);

/// Of a trace. That follows `x.size(0)`, so only what `len(x)` would give is suspect.
std::optional<std::string> find_traced_batch(ImportContext& context, Symbol batch,
                                             std::int64_t traced);

}  // namespace koila
