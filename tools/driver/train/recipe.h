#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace koila {

/// The options that decide what a run computes.
struct Recipe {
  std::int64_t batch = 32;
  std::int64_t epochs = 1;
  std::string optimizer = "adamw";  // or "sgd"
  double learning_rate = 1e-3;
  double momentum = 0;  // of SGD
  double weight_decay = 0;
  double clip_norm = 0;               // 0 for no clipping
  std::string schedule = "constant";  // or "cosine"
  std::int64_t warmup = 0;            // steps
  double hold_out = 0;                // the share of the data that is kept for validation
  bool shuffle = true;
  bool drop_last = false;  // an epoch has only full batches
  std::uint64_t seed = 0;
  // For a plan with float16. The defaults are GradScaler's.
  double loss_scale = 65536;
  std::int64_t growth_interval = 2000;
};

/// What a resumed run must repeat, by the option's name.
std::map<std::string, std::string> fixed_options(const Recipe& recipe);

/// For the step that follows `done` of `total` steps.
double learning_rate_at(const Recipe& recipe, std::int64_t done, std::int64_t total);

}  // namespace koila
