#pragma once

#include "compiler/import/torch/aten/program.h"

namespace koila {

/// Imports the `forward` of a traced or scripted module, with every call inlined. No code of the
/// file runs. For `inference`, each module's `training` is false.
Graph import_script(const Blob& file, const ImportOptions& options);

}  // namespace koila
