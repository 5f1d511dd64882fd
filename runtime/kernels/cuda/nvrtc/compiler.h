#pragma once

// Compiles the GPU's source with NVRTC, which needs no driver and no GPU.

#include <filesystem>
#include <string>

namespace koila::gpu {

std::string nvrtc_version();

/// A cubin for this compute capability, or PTX if the GPU is newer than NVRTC.
std::string compile(const std::string& program, int capability);

/// The same, by way of a file in `folder`. A folder that is empty, damaged or unwritable costs
/// only time.
std::string compile_cached(const std::string& program, int capability,
                           const std::filesystem::path& folder);

/// "kernels" in $KOILA_CACHE_DIR, or else in the user's cache. Empty if the user has none.
std::filesystem::path kernel_cache_folder();

}  // namespace koila::gpu
