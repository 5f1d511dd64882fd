#pragma once

// The calling thread's stream, and its record of faults.

#include <cuda_runtime_api.h>

#include "runtime/kernels/fault.h"

namespace koila::cuda {

/// Throws OutOfMemory or Error, unless the status is success.
void check(cudaError_t status);

/// LibTorch's current stream on the current device.
cudaStream_t current_stream();

/// Pinned memory in which this thread's kernels report bad data, so that no launch has to wait.
Fault* fault_record();

/// Waits for the current stream, then returns and clears what its kernels reported.
Fault await_kernels();

}  // namespace koila::cuda
