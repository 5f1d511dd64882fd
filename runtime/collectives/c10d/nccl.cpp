#include <c10/cuda/CUDAFunctions.h>
#include <torch/csrc/cuda/nccl.h>
#include <torch/version.h>

#define KOILA_HAS_NCCL2 (TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 16)
#if KOILA_HAS_NCCL2
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCLLazy.hpp>
#else
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
#endif

#include "runtime/collectives/c10d/backends.h"
#include "runtime/kernels/cuda_library.h"
#include "runtime/support/fail.h"

namespace koila {

c10::intrusive_ptr<c10d::Backend> make_nccl_backend(const c10::intrusive_ptr<c10d::Store>& store,
                                                    const Rendezvous& rendezvous) {
  if (c10::cuda::device_count() == 0) return {};
  // The options hold a struct of NCCL's, which grows from one of its versions to the next.
  const std::uint64_t version = torch::cuda::nccl::version();
  if (version >> 16U != (std::uint64_t{NCCL_MAJOR} << 16U) + NCCL_MINOR) {
    fail("ranks on GPUs need a torch with NCCL ", NCCL_MAJOR, ".", NCCL_MINOR,
         ", as PyPI's is. For this one, build Koila from its source");
  }
#if KOILA_HAS_NCCL2
  // As the older backend did, it joins at its first use, with a stream for each pair of ranks.
  using NcclBackend = c10d::nccl2::ProcessGroupNCCLLazy;
  const auto options = c10d::NCCLOptions::create();
  options->lazy_init = true;
#else
  using NcclBackend = c10d::ProcessGroupNCCL;
  const auto options = NcclBackend::Options::create();
#endif
  options->timeout = rendezvous.timeout;
  return c10::make_intrusive<NcclBackend>(store, rendezvous.rank, rendezvous.size, options);
}
KOILA_CUDA_EXPORT(make_nccl_backend);

}  // namespace koila
