#pragma once

#include <memory>

#include "runtime/memory/lanes.h"

namespace koila::cuda {

/// Streams from LibTorch's pool, beside the current one. The calling thread never waits for them.
std::unique_ptr<Lanes> open_lanes();

}  // namespace koila::cuda
