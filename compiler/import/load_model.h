#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compiler/ir/graph.h"
#include "compiler/ops/layers.h"

namespace koila {

struct ImportOptions {
  std::map<std::string, std::int64_t> dims;  // --dim
  std::map<std::string, Type> example;       // --example, by input; other keys are ignored
  std::map<std::string, std::optional<int>> batch_axes;  // --batch-axis
  bool inference = false;               // no dropout, running statistics, no updates
  std::optional<Statistics> batchnorm;  // by default what the file says
  bool scored = false;  // a loss will read the outputs, so their sizes cannot depend on the data

  // What a file has lost is refused only if the step needs it, which these tell.
  std::vector<std::string> train;        // --train
  std::vector<std::string> freeze;       // --freeze
  std::vector<std::string> grad_inputs;  // --grad-input
  bool names_outputs = false;            // --output or --loss-output, so no other output is wanted
  bool as_exported = false;              // --as-exported
  bool is_loss = false;      // the file is --loss-model's, whose weights get the prefix "loss."
  bool shapes_only = false;  // no plan will run, so a weight need not have elements

  std::map<std::string, Blob> example_data;  // of its small tensors, which may be sizes
  /// The plan reads how many rows a mask selects, and does not make room for them all.
  bool counts_rows = false;
};

/// Reads a model, whose kind is told from its content. Throws Error.
///
/// In the graph, inputs have the file's names, symbolic shapes and their batch axes, and every
/// symbol has a hint. Weights have unique names: parameters are what may train, running statistics
/// are state, and the rest is constant. A lone output with no name of its own is called "output".
Graph load_model(const std::filesystem::path& path, const ImportOptions& options = {});

}  // namespace koila
