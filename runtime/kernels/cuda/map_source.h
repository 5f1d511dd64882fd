#pragma once

#include <string>

#include "runtime/kernels/cuda/map_arguments.h"
#include "runtime/kernels/cuda/source.h"
#include "runtime/kernels/map_pass.h"

namespace koila::gpu {

/// What a pass's source takes from its loops. Sizes, strides and addresses are arguments instead.
struct MapForm {
  c10::SmallVector<Access, kMaxOperands> accesses;
  int lanes = 1;
  bool across = false;  // the innermost loop is reduced
  bool wide = false;    // offsets or counts need 64 bits
};

/// The pass has at least one loop.
MapForm form_of(const MapPass& pass);

/// Quick to make, and equal only for passes that have the same source.
std::string source_key(const MapPass& pass, const MapForm& form);

KernelSource map_source(const MapPass& pass, const MapForm& form);

}  // namespace koila::gpu
