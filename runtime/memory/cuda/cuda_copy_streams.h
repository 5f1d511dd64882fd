#pragma once

#include <memory>

#include "runtime/memory/copy_streams.h"

namespace koila::cuda {

/// Streams from LibTorch's pool, beside the current one. The calling thread never waits for them.
std::unique_ptr<CopyStreams> open_copy_streams();

}  // namespace koila::cuda
