#include <c10/cuda/CUDAFunctions.h>

#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>

#include "runtime/collectives/c10d/backends.h"

namespace koila {

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                    const Rendezvous& rendezvous) {
  if (c10::cuda::device_count() == 0) return {};
  const auto options = c10d::ProcessGroupNCCL::Options::create();
  options->timeout = rendezvous.timeout;
  return c10::make_intrusive<c10d::ProcessGroupNCCL>(store, rendezvous.rank, rendezvous.size,
                                                     options);
}

}  // namespace koila
