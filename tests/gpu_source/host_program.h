#pragma once

// GPU source, compiled for the CPU behind shim.h.

#include <filesystem>
#include <span>
#include <vector>

#include "runtime/kernels/cuda/gpu_backend.h"

namespace koila::testing {

/// One compilation for all the kernels, unless `folder` has its result. Each runs when it is
/// called.
std::vector<gpu::LoadedKernel> compile_for_host(std::span<const gpu::KernelSource> kernels,
                                                const std::filesystem::path& folder);

}  // namespace koila::testing
