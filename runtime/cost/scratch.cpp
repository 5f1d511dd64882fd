// oneDNN does not promise how much scratch it wants. The bounds here hold all the same, because a
// kernel asks oneDNN first and takes the portable form if the answer is over its bound.

#include "runtime/cost/scratch.h"

#include "runtime/cost/scratch_limits.h"
#include "runtime/plan/machine.h"

namespace koila {
namespace {

constexpr std::int64_t kKiB = 1024;
/// The allocator may round each block up by this much.
constexpr std::int64_t kCpuRounding = 64;
constexpr std::int64_t kCudaRounding = 512;

Size by_device(const Size& cpu, const Size& cuda) {
  return ((1 - Size(cuda_symbol())) * cpu) + (cuda_symbol() * cuda);
}

/// Small calls get little, so that small models have small floors. They gain little from a fast
/// form.
Size fast_allowance(const Size& wanted, const Size& work) {
  return (1 - Size(portable_symbol())) * min(wanted, floor_div(work, 4));
}

/// It matters only for small calls, so a cap keeps it from overflowing.
Size multiplications(const Shape& out, const Size& k) { return min(product(out), 1 << 30) * k; }

Size packing_bytes(const Shape& out, const Size& k) {
  // A transposed output swaps the roles of m and n.
  const Size width = ceil_div(max(out.at(out.size() - 2), out.back()), kGemmPanel) * kGemmPanel;
  const Size depth = min(k, kGemmDepth);
  const Size threads =
      min(threads_symbol(), max(floor_div(multiplications(out, k), kProductGrain), 1));
  return 4 * threads * (min(depth * width, kGemmBlock) + (depth * kGemmBand));
}

Size cpu_matmul_scratch(DType dtype, const Shape& out, const Size& k) {
  if (element_bytes(dtype) != 2) {
    return dtype == DType::f32 ? packing_bytes(out, k) : 0;
  }
  const Size rows = min(out.at(out.size() - 2), kWidenedBlock);
  const Size columns = min(out.back(), kWidenedBlock);
  const Size depth = min(k, kWidenedBlock);
  const Size widened = (4 * ((rows * columns) + ((rows + columns) * depth))) + kCpuRounding;
  return max(onednn_matmul_scratch(out, k), widened + packing_bytes({rows, columns}, depth));
}

Size cuda_conv_scratch(ConvPart part, DType dtype, const Shape& x, const Shape& weight,
                       const Shape& y) {
  const auto sample = [&](const Shape& shape) {
    return element_bytes(dtype) * product(Shape(shape.begin() + 1, shape.end()));
  };
  const auto slab = [&](const Size& bytes) {
    return min(x[0] * bytes, max(bytes, kCudaSlabBytes));
  };
  const Size both = sample(x) + sample(y);
  // The weight in channels-last, or its gradient.
  const Size weights = element_bytes(dtype) * product(weight);
  // Beside that, ATen allocates a slab's result. In float64 it also lays the operands out anew.
  Size activations = slab(both);
  if (dtype != DType::f64) {
    activations =
        part == ConvPart::weight_grad ? 0 : slab(sample(part == ConvPart::forward ? y : x));
  }
  // cuDNN does not promise its workspace. This allows for padded operands and a transformed weight.
  const Size workspace = min(x[0] * both, kCudaSlabBytes) + (4 * weights);
  return weights + activations + workspace + (4 * kCudaRounding);
}

}  // namespace

Size onednn_matmul_scratch(const Shape& out, const Size& k) {
  // Each thread repacks a panel of each factor.
  const Size panels = 4 * (out.at(out.size() - 2) + out.back() + 64) * (k + 64);
  return fast_allowance(threads_symbol() * min(panels, 640 * kKiB), multiplications(out, k));
}

Size matmul_scratch(DType dtype, const Shape& out, const Size& k) {
  // ATen keeps one workspace for cuBLAS, which the reserve covers.
  return by_device(cpu_matmul_scratch(dtype, out, k), 0);
}

Size fast_conv_scratch(ConvPart part, DType dtype, const Shape& weight, const Shape& y) {
  // The weight is repacked with its channels padded. For its gradient, in float32, threads that
  // share out the batch have a copy each, which oneDNN only chooses for small weights.
  const Size taps = product(Shape(weight.begin() + 2, weight.end()));
  const std::int64_t bytes = part == ConvPart::weight_grad ? 4 : element_bytes(dtype);
  const Size packed = bytes * (weight[0] + 32) * (weight[1] + 32) * taps;
  return fast_allowance(packed + (threads_symbol() * 1024 * kKiB),
                        multiplications(y, weight[1] * taps));
}

Size conv_scratch(ConvPart part, DType dtype, const Shape& x, const Shape& weight, const Shape& y,
                  std::int64_t groups) {
  Shape positions = y;
  positions.at(1) = 1;
  const Size count = product(positions);
  const Size width = product(Shape(weight.begin() + 1, weight.end()));
  const Size outputs = floor_div(weight[0], groups);
  const bool widens = part == ConvPart::input_grad && element_bytes(dtype) == 2;
  const Size patch = groups * width * (widens ? 4 : element_bytes(dtype));
  const Size patches = min(count * patch, max(kCpuPatchBytes, kMinPatches * patch));
  Size multiplying = cpu_matmul_scratch(dtype, {groups, outputs, width}, count);
  if (part == ConvPart::forward) {
    multiplying = cpu_matmul_scratch(dtype, {groups, count, outputs}, width);
  } else if (part == ConvPart::input_grad) {
    multiplying = cpu_matmul_scratch(dtype, {groups, count, width}, outputs);
  }
  return by_device(
      max(patches + kCpuRounding + multiplying, fast_conv_scratch(part, dtype, weight, y)),
      cuda_conv_scratch(part, dtype, x, weight, y));
}

Size map_scratch(const Shape& shape, const std::vector<Shape>& reduced_outputs) {
  if (reduced_outputs.empty()) {
    return 0;
  }
  // A CPU thread shares a tile of totals with the thread before it, and one with the next.
  Size totals = 0;
  for (const Shape& output : reduced_outputs) {
    totals = totals + min(product(output), kMapTile);
  }
  const Size threads = min(threads_symbol(), floor_div(product(shape), kMapTile));
  const Size partials = min(floor_div(product(shape), kCudaElementsPerPartial), kCudaPartials);
  return by_device(threads * ((2 * 8 * totals) + kCpuRounding),
                   (8 * std::ssize(reduced_outputs) * partials) + kCudaRounding);
}

Size moments_scratch(const Shape& x, const Shape& mean) { return map_scratch(x, {mean}); }

}  // namespace koila
