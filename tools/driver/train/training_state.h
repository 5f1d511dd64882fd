#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "koila/runner.h"
#include "runtime/collectives/group.h"
#include "tools/driver/train/dataset.h"
#include "tools/driver/train/loss_scaler.h"
#include "tools/driver/train/recipe.h"

namespace koila {

using Texts = std::map<std::string, std::string>;

/// What a resumed run must repeat.
struct RunIdentity {
  Texts options;  // of koila train and koilac, with a digest for the data
  Texts model;    // the plan's digests of it
  Texts frozen;   // a digest of each weight that a checkpoint lacks, over all stages
};

/// With the runner and the optimiser's moments, all that the next step depends on.
struct TrainingState {
  RunIdentity identity;
  std::int64_t step = 0;            // how many are done
  double epoch_loss = 0;            // the sum over this epoch's samples so far
  std::optional<double> last_loss;  // by which the log's line for that step is known
  LossScaler scaler;
};

/// Reads all of the data and of the frozen weights. All ranks call this.
RunIdentity identity_of(const Recipe& recipe, const Runner& runner, const Dataset& data,
                        Group& group);

/// One file, written whole or not at all. Runner::load reads it too. All ranks call this, and
/// the file is the same however many there are.
void save_training_state(const std::filesystem::path& path, const Runner& runner,
                         const NamedTensors& moments, const TrainingState& state, Group& group);

/// Refuses a file that is damaged, or that a run with another state.identity saved.
void load_training_state(const std::filesystem::path& path, Runner& runner,
                         const NamedTensors& moments, const Dataset& data, TrainingState& state,
                         Group& group);

}  // namespace koila
