#pragma once

// What an ONNX file's initializers are, where exporters have merged, split or mixed them.

#include <map>
#include <string>
#include <vector>

#include "compiler/import/onnx/model.h"

namespace koila {

struct OnnxWeight {
  std::string name;
  StoredTensor tensor;
  Role role = Role::constant;
  std::string transpose_of;  // the weight that it is tied to
};

struct OnnxWeights {
  std::vector<OnnxWeight> weights;             // a tied one comes after the one that it is tied to
  std::map<std::string, std::string> updates;  // state, and the value that it has next
  std::vector<std::string> computed;           // parameters that the exporter made, sorted
  std::vector<std::string> notes;
};

/// Removes the Identity and Constant nodes that stand for weights, and gives nodes back the weights
/// that the exporter took from them. Throws IntentError if training needs one that is gone.
OnnxWeights take_weights(OnnxModel& model, const ImportOptions& options);

/// Throws IntentError if one of `computed` would train without being asked to. Only the imported
/// graph tells which of them are mere settings.
void refuse_computed_weights(const OnnxWeights& weights, const Graph& graph,
                             const ImportOptions& options);

}  // namespace koila
