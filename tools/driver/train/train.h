#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "tools/driver/run/rank_options.h"
#include "tools/driver/train/recipe.h"

namespace koila {

struct TrainOptions {
  std::filesystem::path plan;
  std::vector<std::string> data;
  std::vector<std::string> validation_data;
  std::filesystem::path checkpoint;
  std::filesystem::path log;
  std::string budget;
  std::int64_t save_every = 0;  // steps; a checkpoint follows each epoch as well
  bool resume = false;
  Recipe recipe;
  RankOptions ranks;
};

/// Returns 0 when the last epoch is done, or the signal that stopped the run once it was saved.
int train(const TrainOptions& options);

}  // namespace koila
