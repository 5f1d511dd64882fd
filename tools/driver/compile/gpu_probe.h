#pragma once

#include <optional>

#include "runtime/support/free_memory.h"

namespace koila {

/// What the driver says is free on a GPU, or none if there is no driver or no such GPU. The driver
/// is looked for at run time, so the compiler builds and runs without CUDA.
std::optional<FreeMemory> free_gpu_memory(int number);

}  // namespace koila
