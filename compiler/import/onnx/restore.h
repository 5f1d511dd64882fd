#pragma once

// The dynamo exporter's optimiser takes parameters for constants: it merges equal ones, drops those
// that are zero, folds others into what reads them, and removes detach() with every other identity.
// Its records of the original calls tell what happened, and often enough to undo it.

#include <map>
#include <string>
#include <vector>

#include "compiler/import/onnx/model.h"

namespace koila {

struct Restored {
  std::vector<std::string> parameters;            // that have their own values and names again
  std::vector<std::string> lost;                  // parameters that cannot be had again
  std::vector<std::string> folded_batchnorm;      // the nodes that have taken one in
  std::vector<std::string> stale;                 // buffers whose update the file lacks
  std::map<std::string, std::string> updates;     // the other buffers that forward writes
  std::map<std::string, std::string> transposes;  // initializers, and the parameter that each is of
};

/// Changes the model's initializers and its nodes' inputs, and marks the nodes that are in doubt.
Restored restore_module(OnnxModel& model);

}  // namespace koila
