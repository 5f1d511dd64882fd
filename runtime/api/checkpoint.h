#pragma once

#include "koila/runner.h"
#include "runtime/execute/tensor_file.h"

namespace koila {

/// What Runner::save writes, with each weight under its own name. A trainer may add metadata of
/// its own, and tensors whose names start with "optimizer/": Runner::load passes over both.
TensorFile checkpoint_of(const Runner& runner);

}  // namespace koila
