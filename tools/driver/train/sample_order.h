#pragma once

#include <cstdint>
#include <vector>

#include "tools/driver/train/recipe.h"

namespace koila {

using Samples = std::vector<std::int64_t>;  // rows of the data

struct DataSplit {
  Samples training;
  Samples held_out;
};

/// Holds out a random share of the rows. Both parts are in the file's order.
DataSplit split_samples(std::int64_t count, double share, std::uint64_t seed);

/// The order of one epoch. It depends on nothing but its arguments, so a checkpoint need not hold
/// it.
Samples epoch_order(Samples samples, const Recipe& recipe, std::int64_t epoch);

}  // namespace koila
