#include "runtime/cuda/capability.h"

#include "runtime/cuda/context.h"

namespace koila::cuda {

int compute_capability(int device) {
  int major = 0;
  int minor = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  return (10 * major) + minor;
}

}  // namespace koila::cuda
