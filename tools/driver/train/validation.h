#pragma once

#include <cstdint>

#include "koila/runner.h"
#include "tools/driver/run/rank.h"
#include "tools/driver/train/dataset.h"
#include "tools/driver/train/progress.h"
#include "tools/driver/train/sample_order.h"

namespace koila {

/// Runs the rows in eval mode. The loss is the mean of the batches' losses, weighted by their
/// samples. There is an accuracy if an output holds class scores for the integer input "target".
Validation validate(Runner& runner, const Dataset& data, const Samples& rows, std::int64_t batch,
                    const Rank& rank);

}  // namespace koila
