#pragma once

#include "compiler/import/torch/archive.h"
#include "compiler/import/torch/aten/program.h"

namespace koila {

/// Imports what torch.export.save wrote, with guards for all that the exporter assumed of sizes.
/// Nothing is unpickled. Throws IntentError if the step needs what the file has lost.
Graph import_exported(const Archive& archive, const ImportOptions& options);

}  // namespace koila
