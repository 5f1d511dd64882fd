#include "runtime/kernels/cuda/cudart/capability.h"

#include "runtime/kernels/cuda/cudart/context.h"

namespace koila::cuda {

int compute_capability(int device) {
  int major = 0;
  int minor = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  return (10 * major) + minor;
}

}  // namespace koila::cuda
