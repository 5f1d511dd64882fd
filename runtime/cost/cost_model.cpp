#include "runtime/cost/cost_model.h"

#include <algorithm>

namespace koila {

double CostModel::transfer_seconds(double bytes, double buffer_bytes) const {
  const double cached = std::min(1.0, cache_bytes / std::max(buffer_bytes, 1.0));
  return bytes * ((cached / cache_bytes_per_second) + ((1 - cached) / memory_bytes_per_second));
}

CostModel cost_model_of(const Machine& machine) {
  if (machine.cuda) return {1e-5, 3e13, 2e12, 1.5e12, 16e6, 2e10};
  const double threads = machine.threads;
  return {8e-6, 9e10 * threads, 3e10 * threads, std::min(1e10 * threads, 1e11),
          std::max(4e6, 1e6 * threads)};
}

}  // namespace koila
