#include "runtime/execute/scale_search.h"

#include <ATen/ops/aminmax.h>

#include <algorithm>
#include <cmath>

#include "runtime/collectives/group.h"
#include "runtime/memory/host_storage.h"
#include "runtime/plan/plan.h"
#include "runtime/plan/provenance.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr double kBackoff = 16;
// Float16 keeps all its digits from 2^-14 to 2^16. These are for the largest scaled gradient, and
// leave room below it for the gradients of activations, which it sums.
constexpr double kTooSmall = 1;
constexpr double kAim = 0x1p10;

}  // namespace

double largest_magnitude(const NamedTensors& tensors) {
  double largest = 0;
  for (const auto& [name, tensor] : tensors) {
    if (!tensor.defined() || !tensor.is_floating_point() || tensor.numel() == 0) continue;
    // A result that streams lies in a file, and must not come into memory whole.
    const std::int64_t piece = tensor.is_cpu() ? HostBytes::kSlab : tensor.numel();
    for (const at::Tensor& part : tensor.detach().reshape(-1).split(piece)) {
      const auto [least, most] = at::aminmax(part);
      const auto low = least.item<double>();
      const auto high = most.item<double>();
      if (!std::isfinite(low) || !std::isfinite(high)) return HUGE_VAL;
      largest = std::max({largest, -low, high});
      const std::int64_t start = part.storage_offset() * part.element_size();
      HostBytes(part.storage()).evict(start, start + (part.numel() * part.element_size()));
    }
  }
  return largest;
}

ScaleSearch::ScaleSearch(const Plan& plan) : must_be_finite_(plan.objective.contains(kFloat16)) {}

void ScaleSearch::begin() {
  if (!settled_) scale_ = kFirst;
  overflowed_ = settled_ = false;
}

bool ScaleSearch::accept(const NamedTensors& parameters, const NamedTensors& inputs,
                         const at::Tensor& loss, Group* group) {
  if (must_be_finite_ && !std::isfinite(largest_magnitude({{"loss", loss}}))) {
    fail("the loss is not finite. Check the data, or compile with --precision bf16: float16 ends ",
         "at 65,504");
  }
  double largest = std::max(largest_magnitude(parameters), largest_magnitude(inputs));
  if (group != nullptr) {
    for (const auto& rank : group->gather("judge the loss scale", std::vector{largest}))
      largest = std::max(largest, rank.at(0));
  }

  if (!std::isfinite(largest)) {
    const double least = must_be_finite_ ? kLeast : 1;
    if (scale_ <= least) {
      if (!must_be_finite_) return true;
      fail("the gradients are not finite at any loss scale. Check the data, or compile with ",
           "--precision bf16");
    }
    overflowed_ = true;
    scale_ = std::max(scale_ / kBackoff, least);
    return false;
  }
  if (largest * scale_ >= kTooSmall || overflowed_ || scale_ >= kMost) {
    settled_ = largest > 0;
    return true;
  }
  const double wanted = largest == 0 ? scale_ * kFirst : std::exp2(std::logb(kAim / largest));
  scale_ = std::min(wanted, kMost);
  return false;
}

}  // namespace koila
