#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "runtime/collectives/join.h"

namespace koila {

/// Gloo for tensors on the CPU, and NCCL for those on a GPU where there is one.
c10::intrusive_ptr<c10d::ProcessGroup> open_process_group(const Rendezvous& rendezvous);

std::unique_ptr<Transport> transport_over(c10::intrusive_ptr<c10d::ProcessGroup> group);

/// In the CUDA library. Null on a machine with no GPU.
c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                    const Rendezvous& rendezvous);

}  // namespace koila
