#pragma once

// PyTorch's exporters write nodes that compute or differentiate something else than the module did.
// These functions mark such nodes where the file shows what was meant, and import them as meant.

#include "compiler/import/onnx/call.h"

namespace koila {

/// From the dynamo exporter's records, for any graph or function.
void repair_from_records(OnnxGraph& graph);
/// From the patterns that the legacy exporter leaves.
void repair_from_patterns(OnnxGraph& graph);

/// Runs the importer, with the node's repairs around it.
Results import_repaired(OnnxCall& call, Results (*importer)(OnnxCall&));

}  // namespace koila
