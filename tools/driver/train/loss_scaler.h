#pragma once

#include <cstdint>

namespace koila {

/// Dynamic loss scaling, as torch.amp.GradScaler does it. A checkpoint holds these three numbers.
struct LossScaler {
  double scale = 1;
  std::int64_t clean_steps = 0;    // since the scale last changed
  std::int64_t skipped_steps = 0;  // in the whole run; the optimiser does not count them

  /// Halves the scale after a step whose gradients overflowed, and doubles it after
  /// `growth_interval` steps in a row that did not. Throws Error once no scale is left to try.
  void update(bool overflowed, std::int64_t growth_interval);
};

}  // namespace koila
