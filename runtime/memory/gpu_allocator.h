#pragma once

namespace koila {

/// For a program that owns its process, before it makes a budget. LibTorch's allocator for GPUs
/// then uses expandable segments, unless PYTORCH_ALLOC_CONF says whether to, and is capped at the
/// budget while a call runs. So its holes, and cuDNN's choice of workspace, stay inside too.
void own_gpu_allocator(bool own = true);
bool owns_gpu_allocator();

}  // namespace koila
