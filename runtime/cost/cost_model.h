#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "runtime/plan/machine.h"
#include "runtime/shape/dtype.h"

namespace koila {

/// What one call computes. `op` is a kernel's name, or that of the operator which becomes it.
struct KernelWork {
  std::string_view op;
  DType dtype = DType::f32;
  double flops = 0;
  double elements = 0;  // of its largest tensor
};

/// The rates behind every estimate of time. A call takes its launch, its arithmetic and its
/// traffic, one after another.
struct CostModel {
  double call_seconds;
  std::array<double, 4> product_flops_per_second;  // by DType, for the floating ones
  double convolution_flops_per_second;             // in float32; other types scale as products do
  double map_flops_per_second;
  double cache_bytes_per_second;
  double memory_bytes_per_second;
  double cache_bytes;  // the largest tensor that the next call still finds in cache
  double spill_bytes_per_second;
  bool measured = false;

  [[nodiscard]] double arithmetic_seconds(const KernelWork& work) const;
  /// To read or write `bytes` of a buffer that holds `buffer_bytes`.
  [[nodiscard]] double transfer_seconds(double bytes, double buffer_bytes) const;
};

/// Of a kernel that picks from a table or adds to one, the position of the tensor that says how
/// many elements it touches. The rest of the table costs nothing.
std::optional<std::size_t> picked_tensor(std::string_view op);

/// Fixed rates for this kind of machine. Every choice is made by these: chunks decide how sums are
/// rounded, so a choice by measured rates would let a result depend on a clock.
CostModel cost_model_of(const Machine& machine);

}  // namespace koila
