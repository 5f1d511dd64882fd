#pragma once

#include "runtime/kernels/cuda/gpu_backend.h"
#include "tests/gpu_source/launch_state.h"

namespace koila::testing {

/// Runs each thread of each block. Every other launch takes them in reverse, so that a kernel that
/// lacks a barrier goes wrong. Throws Error if only some of a block's threads meet a barrier.
void run_blocks(void (*entry)(const void*), LaunchState& state, const gpu::Launch& launch);

}  // namespace koila::testing
