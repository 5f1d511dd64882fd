#pragma once

#include <optional>

#include "compiler/import/onnx/call.h"

namespace koila {

/// For a node that takes sizes among its inputs, where those depend on the data. It either returns
/// the results, or puts sizes that the plan will read in their place, for the usual importer.
std::optional<Results> import_data_sizes(OnnxCall& call);

/// Unique.
void add_onnx_data_sizes(OnnxTable& table);

}  // namespace koila
