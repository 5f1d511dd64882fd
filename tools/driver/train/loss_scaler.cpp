#include "tools/driver/train/loss_scaler.h"

#include <algorithm>

#include "runtime/execute/scale_search.h"
#include "runtime/support/fail.h"

namespace koila {

void LossScaler::update(bool overflowed, std::int64_t growth_interval) {
  if (overflowed) {
    if (scale <= ScaleSearch::kLeast) {
      fail("the gradients are not finite at any loss scale, and the step was not saved. Check the ",
           "data, or lower --lr.");
    }
    scale = std::max(scale / 2, ScaleSearch::kLeast);
    clean_steps = 0;
    ++skipped_steps;
  } else if (++clean_steps >= growth_interval) {
    scale = std::min(scale * 2, ScaleSearch::kMost);
    clean_steps = 0;
  }
}

}  // namespace koila
