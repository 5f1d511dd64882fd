#pragma once

#include "koila/types.h"

namespace koila {

class Group;
struct Plan;

/// Finds a loss scale at which a step's float16 gradients neither overflow nor vanish, for a caller
/// who cannot skip a step as a GradScaler does. The step runs again until the scale suits it, and
/// the next step starts from there.
class ScaleSearch {
 public:
  static constexpr double kFirst = 0x1p16;
  static constexpr double kLeast = 0x1p-24;
  static constexpr double kMost = 0x1p64;

  explicit ScaleSearch(const Plan& plan);

  /// Before a step's first try.
  void begin();
  [[nodiscard]] double scale() const { return scale_; }
  /// Judges a try by its unscaled gradients. False means that it must run again, at scale(). All
  /// ranks of a group call this, and get one answer.
  ///
  /// Where no scale gives a finite result, a plan for --precision fp16 throws Error, since the
  /// model as it is may have one. A model that is float16 itself gives what PyTorch does, at a
  /// scale of 1.
  bool accept(const NamedTensors& parameters, const NamedTensors& inputs, const at::Tensor& loss,
              Group* group);

 private:
  bool must_be_finite_;
  double scale_ = kFirst;
  bool overflowed_ = false;  // in this step
  bool settled_ = false;     // the last step's gradients were finite, and not all zero
};

/// The largest absolute element, or infinity if any is not finite. It makes no large temporary.
double largest_magnitude(const NamedTensors& tensors);

}  // namespace koila
