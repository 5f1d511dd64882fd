#include "compiler/import/onnx/restore.h"

#include <algorithm>
#include <set>

#include "runtime/support/fail.h"

namespace koila {
namespace {

constexpr std::string_view kParameter = "PARAMETER";

bool is_batch_norm(const FxCall& call) { return call.op.find("batch_norm") != std::string::npos; }

bool has_folded_batch_norm(const OnnxNode& node) {
  return node.call && is_batch_norm(*node.call) && node.call->rule.starts_with("FuseBatchNorm");
}

bool is_layer_with_bias(const OnnxNode& node) {
  return (node.op == "Gemm" && node.call->op == "linear") ||
         (node.op.starts_with("Conv") && node.call->op.starts_with("conv"));
}

/// Which of its call's arguments a layer's input is.
std::optional<std::size_t> argument_for(const OnnxNode& node, std::size_t input) {
  if (input == 0) return {};
  if (is_layer_with_bias(node)) return input;
  if (node.op == "BatchNormalization" && is_batch_norm(*node.call)) return input;
  if (node.op == "LayerNormalization" && node.call->op.ends_with("layer_norm")) return input + 1;
  return {};
}

std::int64_t groups_of(const OnnxNode& node) {
  const auto found = std::ranges::find(node.attributes, "group", &OnnxAttribute::name);
  const auto* groups =
      found == node.attributes.end() ? nullptr : std::get_if<std::int64_t>(&found->value);
  return groups == nullptr ? 1 : *groups;
}

/// One input of a node.
struct Edge {
  OnnxNode* node = nullptr;
  std::size_t input = 0;

  [[nodiscard]] std::string& value() const { return node->inputs[input]; }
};

/// What one call became.
struct Translation {
  const FxCall* call = nullptr;
  std::vector<OnnxNode*> nodes;

  [[nodiscard]] std::vector<Edge> edges() const {
    std::vector<Edge> all;
    for (OnnxNode* node : nodes) {
      for (std::size_t i = 0; i < node->inputs.size(); ++i) all.push_back({node, i});
    }
    return all;
  }
};

class Restorer {
 public:
  explicit Restorer(OnnxModel& model) : model_(&model), graph_(&model.graph) {
    for (const auto& [placeholder, weight] : model.signature.weights)
      placeholders_[weight.name] = placeholder;
    for (std::size_t i = 0; i < graph_->initializers.size(); ++i) {
      OnnxInitializer& each = graph_->initializers[i];
      initializers_[each.name] = i;
      if (const FxWeight* weight = weight_called(each.name)) each.kind = weight->kind;
    }
    for (OnnxNode& node : graph_->nodes) {
      for (const std::string& input : node.inputs) ++readers_[input];
      for (const std::string& output : node.outputs) makers_[output] = &node;
      if (!node.call) continue;
      Translation& translation = calls_[node.call->name];
      translation.call = node.call.get();
      translation.nodes.push_back(&node);
      referenced_.insert(node.call->references.begin(), node.call->references.end());
    }
    // The optimiser makes an initializer of every constant but an output.
    optimised_ = std::ranges::none_of(graph_->nodes, [&](const OnnxNode& node) {
      return node.op == "Constant" && !node.outputs.empty() &&
             std::ranges::count(graph_->outputs, node.outputs[0]) == 0;
    });
  }

  Restored run() && {
    if (optimised_) {
      for (const auto& [name, translation] : calls_) restore(translation);
      find_folded();
      doubt_unrecorded();
    }
    find_updates();
    for (OnnxNode& node : graph_->nodes) {
      if (!node.call || !node.call->in_inlined_block) continue;
      node.doubt = {"ran in a `with` block, and the file does not say whether that was no_grad",
                    kSaveAsPt2};
    }
    result_.lost.assign(lost_.begin(), lost_.end());
    return std::move(result_);
  }

 private:
  [[nodiscard]] const FxWeight* weight_at(const std::string& placeholder) const {
    const auto found = model_->signature.weights.find(placeholder);
    return found == model_->signature.weights.end() ? nullptr : &found->second;
  }

  [[nodiscard]] const FxWeight* weight_called(const std::string& name) const {
    const auto found = placeholders_.find(name);
    return found == placeholders_.end() ? nullptr : weight_at(found->second);
  }

  [[nodiscard]] std::optional<StoredTensor> stored(const std::string& name) const {
    const auto found = initializers_.find(name);
    if (found == initializers_.end()) return {};
    return graph_->initializers[found->second].tensor;
  }

  /// Adds an initializer, unless one has that name.
  void add(const FxWeight& weight, const StoredTensor& tensor) {
    if (!initializers_.try_emplace(weight.name, graph_->initializers.size()).second) return;
    graph_->initializers.push_back({weight.name, tensor, weight.kind});
    if (weight.kind == kParameter) result_.parameters.push_back(weight.name);
  }

  /// The edge reads the same values, under another name.
  void rebind(const Edge& edge, const FxWeight& weight) {
    const std::optional<StoredTensor> tensor = stored(edge.value());
    if (!tensor) return;
    add(weight, *tensor);
    edge.value() = weight.name;
  }

  void make_constant(const Edge& edge) {
    rebind(edge, {edge.value() + ":value", "CONSTANT_TENSOR"});
  }

  void restore_bias(OnnxNode& node) {
    const FxWeight* bias = weight_at(node.call->reference(2));
    const std::optional<StoredTensor> weight = stored(node.inputs[1]);
    if (bias == nullptr || !weight || weight->type.shape.size() < 2 || count_of(*weight) == 0)
      return;
    const Shape& shape = weight->type.shape;
    const std::int64_t count =
        *(node.op == "ConvTranspose" ? shape[1] * groups_of(node) : shape[0]).constant();
    if (count < 1 || count > count_of(*weight)) return;
    const Type type = stored_type(weight->type.dtype, {count});
    add(*bias, {type, make_blob(std::vector<std::byte>(*bytes_of(type).constant()))});
    node.inputs.push_back(bias->name);
  }

  void restore_transposed(OnnxNode& node) {
    const FxWeight* weight = weight_at(node.call->reference(1));
    const std::optional<StoredTensor> tensor = stored(node.inputs[1]);
    if (weight == nullptr || weight->kind != kParameter || !tensor ||
        tensor->type.shape.size() != 2)
      return;
    if (!stored(weight->name)) add(*weight, transposed(*tensor));
    if (readers_[node.inputs[1]] != 1 || weight_called(node.inputs[1]) != nullptr)
      rebind({&node, 1}, {weight->name + ":T", ""});
    result_.transposes[node.inputs[1]] = weight->name;
  }

  void restore_layer(OnnxNode& node) {
    for (std::size_t input = 0; input < node.inputs.size(); ++input) {
      const std::optional<std::size_t> argument = argument_for(node, input);
      if (!argument) continue;
      const std::string name = node.call->reference(*argument);
      if (const FxWeight* weight = weight_at(name)) {
        rebind({&node, input}, *weight);
      } else if (name.empty() && weight_on({&node, input}) != nullptr) {
        make_constant({&node, input});  // a default that happened to equal a weight
      }
    }
    if (node.inputs.size() != 2) return;
    if (is_layer_with_bias(node)) restore_bias(node);
    if (node.op == "MatMul" && node.call->op == "linear") restore_transposed(node);
  }

  /// The module's weight that an edge reads, if it reads one.
  [[nodiscard]] const FxWeight* weight_on(const Edge& edge) const {
    const auto found = result_.transposes.find(edge.value());
    return weight_called(found != result_.transposes.end() ? found->second : edge.value());
  }

  /// The call's arguments that no node makes any more. Sizes and tuples never had a gradient to
  /// lose.
  [[nodiscard]] std::vector<std::string> removed_arguments(const FxCall& call) const {
    std::vector<std::string> removed;
    for (const std::string& name : call.references) {
      if (weight_at(name) == nullptr && !calls_.contains(name) && !is_input(name) &&
          !name.starts_with("getitem") && !name.starts_with("sym_")) {
        removed.push_back(name);
      }
    }
    return removed;
  }

  [[nodiscard]] bool is_input(const std::string& placeholder) const {
    return std::ranges::any_of(model_->input_placeholders,
                               [&](const auto& each) { return each.second == placeholder; });
  }

  /// Pairs a weight that the call reads with one that its nodes read in its place.
  void restore_weights(const Translation& translation, bool has_removed) {
    std::set<const FxWeight*> missing;
    for (const std::string& name : translation.call->references) missing.insert(weight_at(name));
    const std::set<const FxWeight*> named = missing;
    missing.erase(nullptr);
    std::vector<Edge> strangers;
    for (const Edge& edge : translation.edges()) {
      const FxWeight* weight = weight_on(edge);
      missing.erase(weight);
      if (weight != nullptr && !named.contains(weight)) strangers.push_back(edge);
    }
    if (missing.size() == 1 && strangers.size() == 1 && !has_removed)
      return rebind(strangers[0], **missing.begin());
    for (const FxWeight* weight : missing) {
      if (weight->kind == kParameter) lost_.insert(weight->name);
    }
    // With nothing removed, a stranger can only be a constant that happened to equal it.
    for (const Edge& edge : strangers) {
      if (!has_removed || weight_on(edge)->kind != kParameter) make_constant(edge);
    }
  }

  /// How often the call names the value that an edge reads. None if it need not name it.
  [[nodiscard]] std::optional<std::ptrdiff_t> mentions(const FxCall& call, const Edge& edge) const {
    const auto count = [&](const std::string& name) {
      return std::ranges::count(call.references, name);
    };
    if (const FxWeight* weight = weight_on(edge)) return count(placeholders_.at(weight->name));
    const std::map<std::string, std::string>& inputs = model_->input_placeholders;
    if (inputs.contains(edge.value())) return count(inputs.at(edge.value()));
    const auto maker = makers_.find(edge.value());
    if (maker == makers_.end()) return {};
    const OnnxNode& node = *maker->second;
    if (node.call && node.call->name == call.name) return {};
    if (node.outputs.size() > 1 && count(edge.value()) == 0) {
      return std::ranges::count_if(call.references,
                                   [](const std::string& x) { return x.starts_with("getitem"); });
    }
    return std::max(count(edge.value()), node.call ? count(node.call->name) : 0);
  }

  /// The edges that the call does not account for: something between their ends was removed.
  [[nodiscard]] std::vector<Edge> shortcuts(const Translation& translation,
                                            const std::vector<std::string>& removed) const {
    std::vector<Edge> found;
    for (const Edge& edge : translation.edges()) {
      const std::optional<std::ptrdiff_t> count = mentions(*translation.call, edge);
      if (!count) continue;
      // In x - x.detach(), the position tells which is which.
      const bool doubled = std::ranges::count(edge.node->inputs, edge.value()) > *count &&
                           std::ranges::count(removed, translation.call->reference(edge.input)) > 0;
      if (*count == 0 || doubled) found.push_back(edge);
    }
    return found;
  }

  void restore_detach(const Translation& translation, const std::vector<std::string>& removed) {
    const auto is_detach = [](const std::string& name) { return name.starts_with("detach"); };
    std::vector<Edge> edges = shortcuts(translation, removed);
    const bool is_one_value = !edges.empty() && std::ranges::all_of(edges, [&](const Edge& edge) {
      return edge.value() == edges[0].value();
    });
    if (removed.size() == 1 && is_detach(removed[0]) && is_one_value &&
        translation.call->rule.empty()) {
      for (const Edge& edge : edges) edge.node->repair.detached.push_back(edge.input);
      return;
    }
    if (std::ranges::any_of(removed, is_detach)) edges = translation.edges();
    for (const Edge& edge : edges) doubt(edge);
  }

  static void doubt(const Edge& edge) {
    OnnxDoubt& doubt = edge.node->doubt;
    if (!doubt.cause.empty() && doubt.inputs.empty()) return;
    doubt.cause =
        "has been rewired by the exporter's optimiser, which removes detach() without a trace";
    doubt.remedy = kExportUnoptimised;
    doubt.inputs.push_back(edge.input);
  }

  void restore(const Translation& translation) {
    if (OnnxNode& node = *translation.nodes.back(); has_folded_batch_norm(node)) {
      result_.folded_batchnorm.push_back(node.name);
      excused_.insert(node.call->references.begin(), node.call->references.end());
      for (std::size_t input = 1; input < node.inputs.size(); ++input) {
        if (const auto found = initializers_.find(node.inputs[input]); found != initializers_.end())
          graph_->initializers[found->second].kind = kParameter;
      }
      return;
    }
    const std::vector<std::string> removed = removed_arguments(*translation.call);
    has_removed_ = has_removed_ || !removed.empty();
    for (OnnxNode* node : translation.nodes) restore_layer(*node);
    restore_weights(translation, !removed.empty());
    restore_detach(translation, removed);
  }

  /// A parameter that no call names is unused or tied, unless the call that named it is gone.
  void find_folded() {
    std::set<std::string> read;
    for (const OnnxNode& node : graph_->nodes) read.insert(node.inputs.begin(), node.inputs.end());
    for (const OnnxInitializer& each : graph_->initializers) {
      if (!is_floating(each.tensor.type.dtype) || result_.transposes.contains(each.name)) continue;
      for (const std::string& name : each.folded_from) {
        if (weight_called(name) != nullptr && read.contains(each.name)) folded_.insert(name);
      }
    }
    for (const auto& [placeholder, weight] : model_->signature.weights) {
      if (weight.kind != kParameter || excused_.contains(placeholder)) continue;
      if (folded_.contains(weight.name) || (has_removed_ && !stored(weight.name)))
        lost_.insert(weight.name);
    }
  }

  void doubt_inputs(OnnxNode& node) {
    for (std::size_t input = 0; input < node.inputs.size(); ++input) doubt({&node, input});
  }

  /// Nodes that no call accounts for, and outputs that come from another call than they did.
  void doubt_unrecorded() {
    for (OnnxNode& node : graph_->nodes) {
      if (!node.call && node.op != "Identity") doubt_inputs(node);
    }
    const std::vector<std::string>& outputs = model_->signature.outputs;
    for (std::size_t i = 0; outputs.size() == graph_->outputs.size() && i < outputs.size(); ++i) {
      const auto maker = makers_.find(graph_->outputs[i]);
      if (maker != makers_.end() && !calls_.contains(outputs[i]) &&
          !outputs[i].starts_with("getitem")) {
        doubt_inputs(*maker->second);
      }
    }
  }

  /// The exporter makes no output of a buffer's new value, so that stays only if something reads
  /// it.
  void find_updates() {
    std::set<std::string> statistics;
    for (const OnnxNode& node : graph_->nodes) {
      if (node.call && (node.op == "BatchNormalization" || has_folded_batch_norm(node)))
        statistics.insert({node.call->reference(3), node.call->reference(4)});
    }
    for (const auto& [name, value] : model_->signature.updates) {
      if (weight_called(name) == nullptr) continue;
      const std::string& placeholder = placeholders_.at(name);
      const bool was_folded = folded_.contains(name);
      if (statistics.contains(placeholder) ||
          (!stored(name) && !was_folded && !(optimised_ && referenced_.contains(placeholder)))) {
        continue;
      }
      if (stored(name) && !was_folded && makers_.contains(value)) {
        result_.updates[name] = value;
      } else {
        result_.stale.push_back(name);
      }
    }
  }

  OnnxModel* model_;
  OnnxGraph* graph_;
  std::map<std::string, std::string> placeholders_;  // by the weight's name
  std::map<std::string, std::size_t> initializers_;
  std::map<std::string, OnnxNode*> makers_;
  std::map<std::string, int> readers_;  // as the file has them
  std::map<std::string, Translation> calls_;
  std::set<std::string> referenced_;
  std::set<std::string> excused_;  // what a folded BatchNorm read
  std::set<std::string> folded_;
  std::set<std::string> lost_;
  bool optimised_ = false;
  bool has_removed_ = false;
  Restored result_;
};

}  // namespace

Restored restore_module(OnnxModel& model) { return Restorer(model).run(); }

}  // namespace koila
