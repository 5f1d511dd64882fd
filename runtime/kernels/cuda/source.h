#pragma once

// The CUDA source of the GPU's kernels. Making it takes neither CUDA nor a GPU.

#include <span>
#include <string>
#include <string_view>

#include "runtime/shape/dtype.h"

namespace koila::gpu {

/// `text` defines a type `Kernel`, with a type `Arguments` and a static `run(const Arguments&)`.
struct KernelSource {
  std::string name;  // what a profiler shows
  std::string text;
};

/// The shared headers and cuda/device, as they were when Koila was built.
std::string_view prelude();

/// A whole program: the prelude, and an entry point for each kernel.
std::string program_of(std::span<const KernelSource> kernels);
std::string entry_name(const KernelSource& kernel, std::size_t place_in_program);

std::string_view type_name(DType dtype);

}  // namespace koila::gpu
