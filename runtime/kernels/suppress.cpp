// koila::suppress, the greedy part of non-maximum suppression. Each choice depends on all before
// it, so it runs on the host whatever the device.

#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <span>

#include "runtime/support/fail.h"

namespace koila {
namespace {

template <class T>
using Box = std::array<T, 4>;  // the lower corner, then the upper one

/// The intersection over the union.
template <class T>
T overlap(const Box<T>& a, const Box<T>& b) {
  const auto area = [](const Box<T>& box) { return (box[2] - box[0]) * (box[3] - box[1]); };
  const auto shared = [&](std::size_t i) {
    return std::max<T>(0, std::min(a[i + 2], b[i + 2]) - std::max(a[i], b[i]));
  };
  const T both = shared(0) * shared(1);
  return both / (area(a) + area(b) - both);
}

template <class T>
void suppress_rows(const at::Tensor& kept, const at::Tensor& boxes, double threshold,
                   std::int64_t limit) {
  const auto length = static_cast<std::size_t>(kept.size(-1));
  for (std::int64_t start = 0; start < kept.numel(); start += kept.size(-1)) {
    const std::span keep(kept.data_ptr<bool>() + start, length);
    const std::span box(static_cast<const Box<T>*>(boxes.const_data_ptr()) + start, length);
    std::int64_t room = limit;
    for (std::size_t i = 0; i < length; ++i) {
      keep[i] = keep[i] && room > 0;
      if (!keep[i]) continue;
      --room;
      for (std::size_t j = i + 1; j < length; ++j) {
        if (keep[j] && overlap(box[i], box[j]) > threshold) keep[j] = false;
      }
    }
  }
}

void suppress(const at::Tensor& out, const at::Tensor& eligible, const at::Tensor& boxes,
              double threshold, std::int64_t limit) {
  const bool wide = boxes.scalar_type() == at::kDouble;
  if (out.scalar_type() != at::kBool || out.dim() < 1 || out.sizes() != eligible.sizes() ||
      (!wide && boxes.scalar_type() != at::kFloat) || boxes.numel() != 4 * out.numel()) {
    fail("suppress takes two bool[..., n], and f32[..., n, 4] or f64[..., n, 4]");
  }
  const at::Tensor kept = out.copy_(eligible).cpu().contiguous();
  (wide ? suppress_rows<double> : suppress_rows<float>)(kept, boxes.cpu().contiguous(), threshold,
                                                        limit);
  out.copy_(kept);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(koila, library) {
  library.def(
      "suppress(Tensor(a!) out, Tensor eligible, Tensor boxes, float threshold, int limit) -> ()",
      torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, suppress));
}

}  // namespace koila
