#include "compiler/import/onnx/weights.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "compiler/import/context/intent.h"
#include "compiler/import/onnx/restore.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::string_view kExportUnfolded =
    "Export it with training=TRAINING and do_constant_folding=False";

/// True for what PyTorch's exporters call a value that they computed.
bool is_generated(const std::string& name) {
  return name.starts_with("onnx::") || name.starts_with("val_") ||
         name.find('/') != std::string::npos ||
         name.find_first_not_of("0123456789") == std::string::npos;
}

/// The names that a layer reads as its weight or bias.
std::set<std::string> layer_weights(const OnnxGraph& graph) {
  static const std::set<std::string, std::less<>> layers{
      "BatchNormalization", "Conv", "ConvTranspose", "GRU",   "Gemm", "InstanceNormalization",
      "LayerNormalization", "LSTM", "MatMul",        "PRelu", "RNN"};
  std::set<std::string> names;
  for (const OnnxNode& node : graph.nodes) {
    if (!layers.contains(node.op)) continue;
    for (std::size_t i = 1; i < std::min<std::size_t>(node.inputs.size(), 4); ++i) {
      names.insert(node.inputs[i]);
    }
  }
  return names;
}

/// The dynamo exporter says what each weight is.
bool is_marked(const OnnxModel& model) {
  return !model.signature.outputs.empty() ||
         !std::ranges::all_of(model.graph.initializers, &std::string::empty,
                              &OnnxInitializer::kind);
}

/// Statistics and rotary frequencies go by their names, and a mask by its infinities.
bool is_surely_buffer(const std::string& name, const StoredTensor& tensor) {
  if (name.ends_with("running_mean") || name.ends_with("running_var") || name.ends_with("inv_freq"))
    return true;
  constexpr std::int64_t kInspected = 1 << 14;
  for (std::int64_t i = 0; i < std::min(count_of(tensor), kInspected); ++i) {
    if (std::isinf(std::get<double>(element_of(tensor, i)))) return true;
  }
  return false;
}

/// Some converters write weights as Constant nodes, which become initializers here.
void lift_constants(OnnxModel& model, const ImportOptions& options) {
  OnnxGraph& graph = model.graph;
  const bool has_weights = std::ranges::any_of(graph.initializers, [](const OnnxInitializer& x) {
    return is_floating(x.tensor.type.dtype) && count_of(x.tensor) > 1;
  });
  const std::set<std::string> in_layers = layer_weights(graph);
  std::erase_if(graph.nodes, [&](const OnnxNode& node) {
    if (full_name(node) != "Constant" || node.attributes.size() != 1 || node.outputs.size() != 1)
      return false;
    const auto* tensor = std::get_if<StoredTensor>(&node.attributes[0].value);
    const std::string& name = node.outputs[0];
    if (tensor == nullptr || !is_floating(tensor->type.dtype)) return false;
    const bool is_weight =
        in_layers.contains(name) || name.ends_with(".weight") || name.ends_with(".bias");
    const bool could_be = is_weight || count_of(*tensor) > 1;
    const bool is_named = could_be && is_named_to_train(options, name);
    // The constants that PyTorch names itself are plain tensors and literals.
    const bool lifts = model.is_from_pytorch() && is_generated(name)
                           ? is_named && !has_weights
                           : is_named || is_weight || (could_be && !has_weights);
    if (lifts) graph.initializers.push_back({name, *tensor});
    return lifts;
  });
}

void assign_roles(const OnnxModel& model, const ImportOptions& options, OnnxWeights& result) {
  const bool marked = is_marked(model);
  const std::set<std::string> in_layers = layer_weights(model.graph);
  std::set<std::string> parameters;
  for (const auto& [placeholder, weight] : model.signature.weights) {
    if (weight.kind == "PARAMETER") parameters.insert(weight.name);
  }
  for (const auto& [name, tensor, kind, folded_from] : model.graph.initializers) {
    bool trains = is_floating(tensor.type.dtype) && count_of(tensor) > 0;
    if (!kind.empty()) {
      trains = trains && kind.starts_with("PARAMETER");
    } else if (marked) {
      trains =
          trains && options.as_exported &&
          std::ranges::any_of(folded_from, [&](const auto& x) { return parameters.contains(x); });
    } else if (!in_layers.contains(name)) {
      // PyTorch stores a single number only if it is the module's own, or was computed from that.
      // Others hold every scalar this way.
      const bool is_own =
          model.is_from_pytorch() && (!is_generated(name) || name.starts_with("onnx::"));
      trains = trains && (count_of(tensor) > 1 || is_own) && !is_surely_buffer(name, tensor);
    }
    const Role role = result.updates.contains(name) ? Role::state
                      : trains                      ? Role::parameter
                                                    : Role::constant;
    result.weights.push_back({name, tensor, role, ""});
  }
}

void separate_merged(OnnxGraph& graph, OnnxWeights& result) {
  std::map<std::string, std::size_t> places;
  for (std::size_t i = 0; i < result.weights.size(); ++i) places[result.weights[i].name] = i;
  std::vector<std::string> separated;
  std::erase_if(graph.nodes, [&](const OnnxNode& node) {
    if (full_name(node) != "Identity" || node.inputs.size() != 1 || node.outputs.size() != 1) {
      return false;
    }
    const std::string& name = node.outputs[0];
    const auto found = places.find(node.inputs[0]);
    const bool folded = name.starts_with("onnx::") && node.inputs[0].starts_with("onnx::");
    if (found == places.end() || (is_generated(name) && !folded) ||
        std::ranges::count(graph.outputs, name) > 0) {
      return false;
    }
    OnnxWeight copy = result.weights[found->second];
    copy.name = name;
    if (copy.role == Role::parameter) separated.push_back(name);
    result.weights.push_back(std::move(copy));
    return true;
  });
  if (!separated.empty()) {
    result.notes.push_back(concat("the exporter merged weights that were equal; separated ",
                                  separated.size(), " of them, such as ", separated[0]));
  }
}

void tie_transposed(OnnxWeights& result) {
  for (OnnxWeight& weight : result.weights) {
    if (!weight.name.starts_with("onnx::MatMul_") || is_uniform(weight.tensor)) continue;
    for (const OnnxWeight& other : result.weights) {
      if (other.role != Role::parameter || is_generated(other.name) ||
          !is_transpose(weight.tensor, other.tensor)) {
        continue;
      }
      weight.transpose_of = other.name;
      result.notes.push_back(
          concat(weight.name, " is the transpose of ", other.name, "; tied them"));
      break;
    }
  }
}

void refuse_folded_batch_norm(const std::vector<std::string>& nodes, const ImportOptions& options,
                              std::string_view remedy) {
  if (nodes.empty() || options.inference || options.is_loss ||
      (options.batchnorm ? *options.batchnorm == Statistics::frozen : options.as_exported)) {
    return;
  }
  throw IntentError(concat("the exporter folded BatchNorm into ", some_of(nodes),
                           ", so its parameters and statistics are gone. ", remedy,
                           ". To train the folded layers instead, pass --batchnorm frozen"));
}

/// Converters write every BatchNorm for inference, and so does the legacy exporter unless it is
/// told. That one is believed if the statistics have been trained.
void check_frozen_batch_norm(const OnnxModel& model, const ImportOptions& options,
                             OnnxWeights& result) {
  if (!wants_module_gradients(options) || options.batchnorm || options.is_loss) return;
  std::map<std::string, const StoredTensor*> stored;
  for (const OnnxWeight& weight : result.weights) stored[weight.name] = &weight.tensor;
  const auto is_all = [&](const std::string& name, double value) {
    return is_uniform(*stored.at(name)) && element_of(*stored.at(name), 0) == Scalar(value);
  };
  for (const OnnxNode& node : model.graph.nodes) {
    // tf2onnx writes LayerNorm as a BatchNorm whose statistics the graph computes.
    if (node.op != "BatchNormalization" || node.call || node.inputs.size() < 5 ||
        !stored.contains(node.inputs[3]) || !stored.contains(node.inputs[4])) {
      continue;
    }
    const auto mode = std::ranges::find(node.attributes, "training_mode", &OnnxAttribute::name);
    const auto* value =
        mode == node.attributes.end() ? nullptr : std::get_if<std::int64_t>(&mode->value);
    if (node.outputs.size() > 1 || (value != nullptr && *value != 0)) continue;
    if (!model.is_from_pytorch() || is_marked(model) ||
        (is_all(node.inputs[3], 0) && is_all(node.inputs[4], 1))) {
      throw IntentError(concat(
          "the BatchNorm ", node.name, " uses its running statistics, which exporters write even ",
          "for a model that trains on each batch's. Say which with --batchnorm batch or "
          "--batchnorm frozen"));
    }
    result.notes.emplace_back(
        "the model was exported in eval mode, so BatchNorm uses its running statistics; "
        "--batchnorm batch uses the batch's");
  }
}

/// The legacy exporter computes what it can from the module's tensors, and stores that under a name
/// of its own. For products and recurrent layers, that only rearranges a weight.
void check_computed(const OnnxModel& model, const ImportOptions& options, OnnxWeights& result) {
  static const std::set<std::string, std::less<>> rearranging{"GRU",    "Gemm",  "LSTM",
                                                              "MatMul", "PRelu", "RNN"};
  std::set<std::string> computed;
  for (const OnnxWeight& weight : result.weights) {
    if (weight.role == Role::parameter && weight.transpose_of.empty() && is_generated(weight.name))
      computed.insert(weight.name);
  }
  std::vector<std::string> folded;
  std::set<std::string> explained;
  for (const OnnxNode& node : model.graph.nodes) {
    const auto is_computed = [&](std::size_t i) {
      return i < node.inputs.size() && computed.contains(node.inputs[i]);
    };
    const bool is_folded = node.op.starts_with("Conv") && is_computed(1) && is_computed(2);
    if (is_folded) folded.push_back(node.name);
    if (is_folded || rearranging.contains(node.op))
      explained.insert(node.inputs.begin(), node.inputs.end());
    if (node.op == "MatMul" && is_computed(1) && !options.inference) {
      result.notes.emplace_back(
          "weights called onnx::MatMul_N are the module's, transposed; do_constant_folding=False "
          "keeps their names");
    }
  }
  refuse_folded_batch_norm(folded, options, kExportUnfolded);
  std::ranges::set_difference(computed, explained, std::back_inserter(result.computed));
}

void check_restored(const Restored& restored, const ImportOptions& options) {
  refuse_folded_batch_norm(restored.folded_batchnorm, options, kExportUnoptimised);
  if (!wants_module_gradients(options)) return;
  std::vector<std::string> needed = restored.lost;
  std::erase_if(needed, [&](const std::string& name) { return !would_train(options, name); });
  if (!needed.empty()) {
    refuse_to_train(concat("the exporter's optimiser has folded or dropped the parameters ",
                           some_of(needed), ", so they cannot train"),
                    concat(kExportUnoptimised, ", or name only others with --train"));
  }
  if (!restored.stale.empty()) {
    refuse_to_train(concat("the module updates the buffers ", some_of(restored.stale),
                           " in each step, and the file does not hold how"),
                    kSaveAsPt2);
  }
}

OnnxWeights take_marked_weights(OnnxModel& model, const ImportOptions& options) {
  const Restored restored = model.signature.outputs.empty() ? Restored() : restore_module(model);
  check_restored(restored, options);
  OnnxWeights result{.updates = restored.updates};
  assign_roles(model, options, result);
  for (OnnxWeight& weight : result.weights) {
    const auto found = restored.transposes.find(weight.name);
    if (found != restored.transposes.end()) weight.transpose_of = found->second;
  }
  if (!restored.parameters.empty()) {
    result.notes.push_back("restored the parameters " + some_of(restored.parameters) +
                           ", which the exporter had merged, dropped or transposed");
  }
  return result;
}

OnnxWeights take_plain_weights(OnnxModel& model, const ImportOptions& options) {
  lift_constants(model, options);
  OnnxWeights result;
  assign_roles(model, options, result);
  if (model.is_from_pytorch()) {
    separate_merged(model.graph, result);
    tie_transposed(result);
    check_computed(model, options, result);
  }
  return result;
}

}  // namespace

OnnxWeights take_weights(OnnxModel& model, const ImportOptions& options) {
  OnnxWeights result =
      is_marked(model) ? take_marked_weights(model, options) : take_plain_weights(model, options);
  check_frozen_batch_norm(model, options, result);
  std::ranges::stable_partition(result.weights,
                                [](const auto& x) { return x.transpose_of.empty(); });
  return result;
}

void refuse_computed_weights(const OnnxWeights& weights, const Graph& graph,
                             const ImportOptions& options) {
  if (!wants_module_gradients(options)) return;
  const GradientPaths paths(graph, options);
  std::vector<std::string> names;
  for (const Leaf& leaf : graph.leaves) {
    if (std::ranges::binary_search(weights.computed, leaf.name) &&
        paths.cross(leaf.value, leaf.value) && !is_named_to_train(options, leaf.name)) {
      names.push_back(leaf.name);
    }
  }
  if (names.empty()) return;
  refuse_to_train(concat("the exporter computed ", some_of(names), " from the module's tensors, ",
                         "and the file does not say whether those were parameters"),
                  concat(kExportUnfolded, ", or name these with --freeze or --train"));
}

}  // namespace koila
