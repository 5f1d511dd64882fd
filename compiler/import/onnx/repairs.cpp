#include "compiler/import/onnx/repairs.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "compiler/import/context/stack_trace.h"
#include "compiler/ir/operator.h"

namespace koila {
namespace {

/// The nodes of one graph, by their outputs.
class Makers {
 public:
  explicit Makers(OnnxGraph& graph) {
    for (OnnxNode& node : graph.nodes) {
      for (const std::string& output : node.outputs) nodes_[output] = &node;
    }
  }

  /// The node that makes a node's input, if it has this operator.
  [[nodiscard]] OnnxNode* of(const OnnxNode* reader, std::size_t input, std::string_view op) const {
    if (reader == nullptr || input >= reader->inputs.size()) return nullptr;
    const auto found = nodes_.find(reader->inputs[input]);
    return found != nodes_.end() && found->second->op == op ? found->second : nullptr;
  }

 private:
  std::map<std::string, OnnxNode*> nodes_;
};

void set_attribute(OnnxNode& node, OnnxAttribute attribute) {
  std::erase_if(node.attributes, [&](const auto& old) { return old.name == attribute.name; });
  node.attributes.push_back(std::move(attribute));
}

/// The exporter writes every BatchNorm as if it were in eval mode.
void repair_batch_norm(OnnxNode& node, const FxCall& call) {
  constexpr std::size_t kTraining = 5;
  constexpr std::size_t kMomentum = 6;
  if (call.argument(kTraining) != "True" || call.reference(3).empty()) return;
  set_attribute(node, {"training_mode", "", std::int64_t{1}});
  if (const auto momentum = call.number(kMomentum))
    set_attribute(node, {"momentum", "", 1 - *momentum});
}

void repair_embedding(OnnxNode& node, const FxCall& call) {
  constexpr double kMostRows = 0x1p53;
  if (const double row = call.number(2).value_or(-1); row >= 0 && row < kMostRows)
    node.repair.padding_row = static_cast<std::int64_t>(row);
  if (call.argument(3) == "True")
    node.doubt = {"is an embedding with scale_grad_by_freq, which ONNX lacks", kSaveAsPt2};
}

/// The attention of both exporters zeroes the NaNs after its softmax only for a boolean mask.
void repair_masked_softmaxes(OnnxGraph& graph, const Makers& makers,
                             const std::function<bool(const OnnxNode& add)>& is_attention) {
  std::set<const OnnxNode*> boolean;
  for (const OnnxNode& node : graph.nodes) {
    if (node.op == "IsNaN" && (!node.call || node.call->op == "scaled_dot_product_attention"))
      boolean.insert(makers.of(&node, 0, "Softmax"));
  }
  for (OnnxNode& node : graph.nodes) {
    OnnxNode* add = node.op == "Softmax" ? makers.of(&node, 0, "Add") : nullptr;
    if (add == nullptr || !is_attention(*add)) continue;
    if (boolean.contains(&node)) {
      add->repair.mask_hides = add->call != nullptr;
    } else {
      node.repair.zeroes_hidden_rows = true;
    }
  }
}

/// The one row of a table that is all zeros, as nn.Embedding leaves that of its padding_idx.
std::optional<std::int64_t> zero_row(const StoredTensor& table) {
  if (!is_floating(table.type.dtype) || table.type.shape.size() != 2) return {};
  const std::int64_t rows = *table.type.shape[0].constant();
  if (rows < 2 || *table.type.shape[1].constant() < 2) return {};
  const std::size_t width = table.data.bytes.size() / rows;
  std::optional<std::int64_t> found;
  for (std::int64_t row = 0; row < rows; ++row) {
    if (std::ranges::any_of(table.data.bytes.subspan(row * width, width),
                            [](std::byte x) { return x != std::byte{0}; })) {
      continue;
    }
    if (found) return {};
    found = row;
  }
  return found;
}

void repair_padding_rows(OnnxGraph& graph) {
  std::map<std::string, const StoredTensor*> tables;
  for (const OnnxInitializer& each : graph.initializers) tables[each.name] = &each.tensor;
  for (OnnxNode& node : graph.nodes) {
    // An embedding's Gather has no axis, where indexing writes one.
    if (node.op == "Gather" && node.attributes.empty() && !node.inputs.empty() &&
        tables.contains(node.inputs[0])) {
      node.repair.padding_row = zero_row(*tables.at(node.inputs[0]));
    }
  }
}

/// max(dim) is two nodes, of which the second stays if the indices are used.
void repair_paired_extremes(OnnxGraph& graph) {
  std::set<std::pair<std::string, std::string>> located;
  for (const OnnxNode& node : graph.nodes) {
    if ((node.op == "ArgMax" || node.op == "ArgMin") && !node.inputs.empty())
      located.emplace("Reduce" + node.op.substr(3), node.inputs[0]);
  }
  for (OnnxNode& node : graph.nodes) {
    if (!node.inputs.empty() && located.contains({node.op, node.inputs[0]}))
      node.repair.picks_one = true;
  }
}

/// The exporter's atan2(y, x) is -pi on the negative axis, and PyTorch's is pi. A real signal's
/// spectrum lies on that axis at its first and last frequency, so there it matters.
void repair_phases(OnnxGraph& graph, const Makers& makers) {
  for (const OnnxNode& node : graph.nodes) {
    OnnxNode* above = node.op == "Where" ? makers.of(&node, 0, "Greater") : nullptr;
    const OnnxNode* angle = makers.of(makers.of(&node, 1, "Add"), 0, "Atan");
    const OnnxNode* imaginary = makers.of(makers.of(angle, 0, "Div"), 0, "Gather");
    if (imaginary == nullptr || imaginary != makers.of(above, 0, "Gather") ||
        angle != makers.of(makers.of(&node, 2, "Sub"), 0, "Atan")) {
      continue;
    }
    if (makers.of(makers.of(imaginary, 0, "Transpose"), 0, "STFT") == nullptr) continue;
    auto readers = std::ranges::count(graph.outputs, node.inputs[0]);
    for (const OnnxNode& other : graph.nodes)
      readers += std::ranges::count(other.inputs, node.inputs[0]);
    if (readers == 1) above->op = "GreaterOrEqual";
  }
}

/// A mask of zeros and the lowest number, with minus infinity for that number.
Expr hiding(ImportContext& context, Expr mask) {
  const Expr hidden = scalar_like(mask, -HUGE_VAL);
  const Expr shown = scalar_like(mask, 0.0);
  const Node* made = context.producer_of(mask);
  if (made == nullptr || made->op->opcode != Opcode::where)
    return where(eq(mask, shown), shown, hidden);
  return where(context[made->operands[0]], shown, hidden);
}

}  // namespace

void repair_from_records(OnnxGraph& graph) {
  for (OnnxNode& node : graph.nodes) {
    if (!node.call) continue;
    const FxCall& call = *node.call;
    if (call.op == "detach" && node.op == "Identity") node.repair.detached = {0};
    if (call.op == "embedding" && node.op == "Gather") repair_embedding(node, call);
    if (node.op == "BatchNormalization") repair_batch_norm(node, call);
    node.repair.picks_one = call.op == "max.dim" || call.op == "min.dim";
    if (call.in_custom_function) node.doubt = {kInCustomFunction, kAvoidCustomFunction};
  }
  repair_masked_softmaxes(graph, Makers(graph), [](const OnnxNode& add) {
    return add.call && add.call->op == "scaled_dot_product_attention";
  });
}

void repair_from_patterns(OnnxGraph& graph) {
  repair_paired_extremes(graph);
  repair_padding_rows(graph);
  const Makers makers(graph);
  repair_phases(graph, makers);
  // scaled_dot_product_attention scales both queries and keys, by the root of its scale.
  repair_masked_softmaxes(graph, makers, [&](const OnnxNode& add) {
    const auto is_scaled = [&](std::size_t side) {
      const OnnxNode* scaled = makers.of(makers.of(&add, 0, "MatMul"), side, "Mul");
      return makers.of(scaled, 1, "Sqrt") != nullptr || makers.of(scaled, 1, "Constant") != nullptr;
    };
    return is_scaled(0) && is_scaled(1);
  });
}

Results import_repaired(OnnxCall& call, Results (*importer)(OnnxCall&)) {
  const OnnxRepair& repair = call.node.repair;
  if (repair.mask_hides) call.values.at(1) = hiding(call.context, call.input(1));
  Results results = import_emulated(call, importer);
  if (repair.zeroes_hidden_rows) {
    const Expr shares = tensor_in(results.values.at(0));
    return where(pointwise("isnan", {shares}), scalar_like(shares, 0), shares);
  }
  if (repair.padding_row && !call.context.options().inference) {
    const Expr rows = tensor_in(results.values.at(0));
    const Expr padding =
        eq(cast(call.input(1), DType::i64), value_of(call.context, *repair.padding_row));
    if (!call.node.call) {
      call.context.note(concat("row ", *repair.padding_row, " of ", call.node.inputs[0],
                               " is its only row of zeros; took it for the padding_idx"));
    }
    return where(unsqueeze(padding, -1), detach(rows), rows);
  }
  return results;
}

}  // namespace koila
