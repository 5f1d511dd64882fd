#pragma once

// All that calls CUDA lies in libkoila_cuda.so. The runtime opens it if LibTorch has CUDA, so one
// build serves a LibTorch for the CPU and one for CUDA.

#include <string>

namespace koila {

/// Why the library is not open, or nothing if it is.
const std::string& cuda_library_problem();

/// Throws Error if the library is not open.
void* cuda_library_symbol(const char* name);

/// Of the device with this index: 75 for sm_75, 90 for sm_90, and so on.
int compute_capability(int device);

/// "CUDA 12.8, NVRTC 12.8", once NVRTC has compiled a kernel. It needs no GPU.
std::string cuda_versions();

}  // namespace koila

/// In the library, after a function that the runtime calls.
#define KOILA_CUDA_EXPORT(function) \
  extern "C" const decltype(&(function)) koila_##function = &(function)

/// In the runtime, that function.
#define KOILA_CUDA_IMPORT(function)                                                           \
  ([] {                                                                                       \
    static const auto kFound =                                                                \
        *static_cast<decltype(&(function))*>(koila::cuda_library_symbol("koila_" #function)); \
    return kFound;                                                                            \
  }())
