#pragma once

#include "runtime/plan/machine.h"

namespace koila {

/// The rates behind every estimate of time. They only rank choices, so their ratios matter and
/// their scale does not.
struct CostModel {
  double call_seconds;
  double flops_per_second;
  double cache_bytes_per_second;
  double memory_bytes_per_second;
  double cache_bytes;  // the largest tensor that the next call still finds in cache

  double spill_bytes_per_second = 1.5e9;

  /// To read or write `bytes` of a buffer that holds `buffer_bytes`.
  [[nodiscard]] double transfer_seconds(double bytes, double buffer_bytes) const;
};

CostModel cost_model_of(const Machine& machine);

}  // namespace koila
