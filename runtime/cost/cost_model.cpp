#include "runtime/cost/cost_model.h"

#include <algorithm>

namespace koila {
namespace {

/// Attention's products are of tiles, and stop for a softmax.
constexpr double kAttentionEfficiency = 0.8;
/// In a map's flops, for each element: what attention spends on a row whatever the number of keys,
/// and a kernel that counts none, such as a pooling.
constexpr double kAttentionRowFlops = 250;
constexpr double kUncountedFlops = 15;

bool mentions(std::string_view op, std::string_view word) {
  return op.find(word) != std::string_view::npos;
}

}  // namespace

double CostModel::arithmetic_seconds(const KernelWork& work) const {
  const std::string_view op = work.op;
  if (op == "koila::map") return work.flops / map_flops_per_second;
  if (work.flops == 0) return kUncountedFlops * work.elements / map_flops_per_second;
  const double product = product_flops_per_second.at(
      static_cast<std::size_t>(is_floating(work.dtype) ? work.dtype : DType::f32));
  if (op.ends_with("matmul") || op.ends_with("outer")) return work.flops / product;
  if (mentions(op, "attention")) {
    return (work.flops / (product * kAttentionEfficiency)) +
           (kAttentionRowFlops * work.elements / map_flops_per_second);
  }
  if (mentions(op, "conv"))
    return work.flops / (convolution_flops_per_second * product / product_flops_per_second[0]);
  return work.flops / map_flops_per_second;
}

double CostModel::transfer_seconds(double bytes, double buffer_bytes) const {
  const double cached = std::min(1.0, cache_bytes / std::max(buffer_bytes, 1.0));
  return bytes * ((cached / cache_bytes_per_second) + ((1 - cached) / memory_bytes_per_second));
}

std::optional<std::size_t> picked_tensor(std::string_view op) {
  if (op == "koila::take" || op == "koila::gather") return 0;
  if (op == "koila::put" || op.starts_with("koila::scatter")) return 1;
  return std::nullopt;
}

CostModel cost_model_of(const Machine& machine) {
  // Round figures for a GPU between an A100 and an H100, with no TF32. They were not measured.
  if (machine.cuda) {
    return {.call_seconds = 1e-5,
            .product_flops_per_second = {3e13, 2e13, 3e14, 3e14},
            .convolution_flops_per_second = 2e13,
            .map_flops_per_second = 3e13,
            .cache_bytes_per_second = 2e12,
            .memory_bytes_per_second = 1.5e12,
            .cache_bytes = 16e6,
            .spill_bytes_per_second = 2e10};
  }
  const double threads = machine.threads;
  const double product = 1.5e11 * threads;
  return {.call_seconds = 8e-6,
          .product_flops_per_second = {product, product / 2, product, product},
          .convolution_flops_per_second = 1.2e11 * threads,
          .map_flops_per_second = 6e10 * threads,
          .cache_bytes_per_second = 3e10 * threads,
          .memory_bytes_per_second = std::min(1e10 * threads, 1e11),
          .cache_bytes = std::max(4e6, 1e6 * threads),
          .spill_bytes_per_second = 1.5e9};
}

}  // namespace koila
