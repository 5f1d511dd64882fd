#include "runtime/kernels/cuda/cudart/context.h"
#include "runtime/kernels/cuda/nvrtc/compiler.h"
#include "runtime/kernels/cuda/source.h"
#include "runtime/kernels/cuda_library.h"
#include "runtime/support/fail.h"

namespace koila {

int compute_capability(int device) {
  int major = 0;
  int minor = 0;
  cuda::check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  cuda::check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  return (10 * major) + minor;
}
KOILA_CUDA_EXPORT(compute_capability);

std::string cuda_versions() {
  int runtime = 0;
  cuda::check(cudaRuntimeGetVersion(&runtime));
  gpu::compile(gpu::program_of({}), /*capability=*/80);
  return concat("CUDA ", runtime / 1000, ".", runtime % 1000 / 10, ", NVRTC ",
                gpu::nvrtc_version());
}
KOILA_CUDA_EXPORT(cuda_versions);

}  // namespace koila
