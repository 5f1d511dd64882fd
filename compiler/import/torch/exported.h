#pragma once

#include "compiler/import/torch/archive.h"
#include "compiler/import/torch/aten/program.h"

namespace koila {

/// Reads what torch.export.save wrote. Nothing is unpickled.
/// Sizes are unbounded: the caller runs it only at those that it holds for.
AtenProgram read_exported(const Archive& archive);

/// Imports that, with guards for all that the exporter assumed of sizes. Throws IntentError if the
/// step needs what the file has lost.
Graph import_exported(const Archive& archive, const ImportOptions& options);

}  // namespace koila
