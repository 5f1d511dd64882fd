#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "koila/error.h"

namespace koila {

struct Graph;

/// Each field is koilac's flag of that name, in the same words. Empty means "not given".
struct CompileOptions {
  std::string budget = "auto";
  std::string device;
  std::filesystem::path example;
  std::vector<std::string> dims;        // NAME=N or NAME=LEAST..MOST
  std::vector<std::string> batch_axes;  // INPUT=AXIS or INPUT=none
  std::string loss;
  std::filesystem::path loss_model;
  std::vector<std::string> loss_outputs;  // NAME[=WEIGHT]
  std::vector<std::string> outputs;
  bool inference = false;
  std::vector<std::string> grad_inputs;
  std::vector<std::string> freeze;
  std::vector<std::string> train;
  std::string optimizer;
  std::string batchnorm;
  bool as_exported = false;
  std::string precision;
  std::optional<std::int64_t> chunk;
  std::filesystem::path spill;
  std::optional<int> ranks;
  std::optional<int> stages;

  bool unchunked = false;    // one schedule with no sweep, to compare others with
  bool with_eval = true;     // a training plan also holds the model in eval mode
  bool shapes_only = false;  // for Koila's own tools, which ask a plan for its figures alone
  /// For Koila's own tools. It is called after each pass.
  std::function<void(std::string_view pass, const Graph&)> observe;
};

/// Does what koilac does: it writes `plan`, and the weights beside it. Returns the repairs and
/// warnings that koilac would print. Throws BudgetError below the floor, and Error for other bad
/// input, and then no file has changed.
std::vector<std::string> compile_model(const std::filesystem::path& model,
                                       const std::filesystem::path& plan,
                                       const CompileOptions& options = {});

}  // namespace koila
