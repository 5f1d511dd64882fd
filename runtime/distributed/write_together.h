#pragma once

#include <map>
#include <string>

#include "runtime/collectives/group.h"
#include "runtime/execute/tensor_file.h"

namespace koila {

/// Writes one file of every rank's tensors. Only rank 0 has a `file`, and commits it; the metadata
/// is its own. A tensor that `axes` names is joined from all ranks along that axis, and any other
/// comes from the first rank that has it. They travel in small pieces, so no rank needs room for
/// another's.
void write_together(Group& group, AtomicFile* file, const TensorFile& contents,
                    const std::map<std::string, std::size_t>& axes = {});

}  // namespace koila
