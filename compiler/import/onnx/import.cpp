#include "compiler/import/onnx/import.h"

#include <algorithm>
#include <ranges>
#include <set>
#include <unordered_map>

#include "compiler/import/context/intent.h"
#include "compiler/import/onnx/call.h"
#include "compiler/import/onnx/data_sizes.h"
#include "compiler/import/onnx/repairs.h"
#include "compiler/import/onnx/weights.h"

namespace koila {
namespace {

constexpr int kMaxDepth = 64;  // of functions and subgraphs
constexpr std::int64_t kMaxCalls = 2'000'000;

std::string joined(const std::set<std::string>& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return text;
}

/// Visits a node, and every node of the graphs and functions inside it.
void visit_within(const OnnxModel& model, const OnnxNode& root,
                  const std::function<void(const OnnxNode&)>& visit) {
  std::set<const OnnxGraph*> seen;
  for (std::vector<const OnnxNode*> pending{&root}; !pending.empty();) {
    const OnnxNode& node = *pending.back();
    pending.pop_back();
    visit(node);
    const auto enter = [&](const OnnxGraph& graph) {
      if (!seen.insert(&graph).second) return;
      for (const OnnxNode& inner : graph.nodes) pending.push_back(&inner);
    };
    for (const OnnxAttribute& attribute : node.attributes) {
      if (const auto* body = std::get_if<std::shared_ptr<const OnnxGraph>>(&attribute.value))
        enter(**body);
    }
    const auto function = model.functions.find(full_name(node));
    if (function != model.functions.end()) enter(function->second);
  }
}

bool is_supported(const OnnxModel& model, const std::string& name) {
  if (onnx_table().contains(name) || model.functions.contains(name)) return true;
  static const std::vector<std::string> standard = standard_functions();
  return std::ranges::binary_search(standard, name);
}

void remove_unread(OnnxModel& model) {
  std::set<std::string> read(model.graph.outputs.begin(), model.graph.outputs.end());
  std::vector<OnnxNode> kept;
  for (OnnxNode& root : std::views::reverse(model.graph.nodes)) {
    if (std::ranges::none_of(root.outputs, [&](const auto& x) { return read.contains(x); }))
      continue;
    visit_within(model, root, [&](const OnnxNode& node) {
      read.insert(node.inputs.begin(), node.inputs.end());
    });
    kept.push_back(std::move(root));
  }
  std::ranges::reverse(kept);
  model.graph.nodes = std::move(kept);
}

struct Pruned {
  std::string outputs;
  std::string reason;
  bool had_first = false;
};

/// Removes what needs an unsupported operator, or the one that `failed` for this `reason`. Says
/// which outputs went, if any. Throws Error if all did, or one that may be a loss.
std::optional<Pruned> prune_unsupported(OnnxModel& model, const std::string& failed,
                                        const std::string& reason) {
  std::set<std::string> operators;
  std::set<std::string> lost;
  std::erase_if(model.graph.nodes, [&](const OnnxNode& root) {
    bool fails = false;
    visit_within(model, root, [&](const OnnxNode& node) {
      const bool supported = is_supported(model, full_name(node)) && full_name(node) != failed;
      if (!supported) operators.insert(full_name(node));
      fails = fails || !supported || std::ranges::any_of(node.inputs, [&](const auto& x) {
                return !x.empty() && lost.contains(x);
              });
    });
    if (fails) lost.insert(root.outputs.begin(), root.outputs.end());
    return fails;
  });
  std::set<std::string> dropped;
  for (const std::string& output : model.graph.outputs) {
    if (lost.contains(output)) dropped.insert(output);
  }
  if (dropped.empty()) return {};
  const bool had_first = lost.contains(model.graph.outputs[0]);
  std::erase_if(model.graph.outputs, [&](const auto& x) { return lost.contains(x); });
  const std::string cause = "these operators are not supported: " + joined(operators);
  if (model.graph.outputs.empty() || std::ranges::any_of(model.scalar_outputs, [&](const auto& x) {
        return dropped.contains(x);
      })) {
    fail(cause);
  }
  remove_unread(model);
  return Pruned{joined(dropped), reason.empty() ? cause : reason, had_first};
}

/// A file with a fixed batch holds tensors of that size, such as a class token for each sample or a
/// first state of zeros. Where one meets the free batch, the node is tried with it made free too.
Results import_at_any_batch(OnnxCall& call) {
  constexpr int kLeadingDims = 2;
  const auto importer = [](OnnxCall& c) {
    const std::optional<Results> results = import_data_sizes(c);
    return results ? *results : onnx_table().at(full_name(c.node))(c);
  };
  const std::vector<OnnxValue> given = call.values;
  for (int dim = 0;;) {
    try {
      return import_repaired(call, importer);
    } catch (const SymbolIsFixed&) {
      bool changed = false;
      for (; !changed && dim < kLeadingDims; ++dim) {
        for (std::size_t i = 0; i < given.size(); ++i) {
          const Expr* x = std::get_if<Expr>(&given[i]);
          if (x == nullptr) continue;
          call.values[i] = call.context.stretch(*x, dim);
          changed = changed || call.input(i).id != x->id;
        }
      }
      if (!changed) throw;
    }
  }
}

/// An Error that already names its node.
class NodeError : public Error {
 public:
  using Error::Error;
};

struct Scope {
  const Scope* outer = nullptr;
  std::int64_t opset = 0;
  int depth = 0;
  std::string caller;  // the node of the file that a function's nodes are named after
  std::vector<OnnxAttribute> attributes;
  std::unordered_map<std::string, OnnxValue> values;

  [[nodiscard]] OnnxValue find(const std::string& name) const {
    if (name.empty()) return {};
    if (const auto found = values.find(name); found != values.end()) return found->second;
    if (outer == nullptr) fail("nothing before it makes the value '", name, "'");
    return outer->find(name);
  }
};

std::vector<Expr> tensors_in(const OnnxValue& value) {
  if (const auto* sequence = std::get_if<Sequence>(&value)) return *sequence;
  if (const auto* x = std::get_if<Emulated>(&value)) return {x->held};
  return value.index() == 0 ? Sequence() : Sequence{tensor_in(value)};
}

/// A way through a node that is in doubt.
struct Passage {
  std::string source;
  OnnxDoubt doubt;
  std::vector<Expr> operands;
  std::vector<Expr> results;
};

class Interpreter {
 public:
  Interpreter(const OnnxModel& model, ImportContext& context)
      : model_(&model), context_(&context) {}

  /// Once the graph has its outputs.
  void refuse_doubted_gradients() const {
    if (passages_.empty() || !wants_module_gradients(context_->options())) return;
    const GradientPaths paths(context_->graph(), context_->options());
    for (const auto& [source, doubt, operands, results] : passages_) {
      for (const Expr operand : operands) {
        if ((doubt.blocks && paths.varies(operand.id)) ||
            std::ranges::any_of(results, [&](Expr y) { return paths.cross(operand.id, y.id); }))
          refuse_to_train(concat("the node ", source, " ", doubt.cause), doubt.remedy);
      }
    }
  }

  std::vector<OnnxValue> run(const OnnxGraph& graph, Scope scope, std::vector<OnnxValue> inputs) {
    if (scope.depth > kMaxDepth)
      fail("functions and subgraphs nest more than ", kMaxDepth, " deep");
    if (inputs.size() > graph.inputs.size()) fail("it has too many inputs");
    inputs.resize(graph.inputs.size());
    for (std::size_t i = 0; i < inputs.size(); ++i) scope.values[graph.inputs[i]] = inputs[i];
    for (const OnnxInitializer& each : graph.initializers) {
      if (scope.depth > 0) scope.values[each.name] = context_->constant(each.name, each.tensor);
    }
    for (const auto& [name, encoding] : graph.encodings)
      scope.values[name] = emulate(tensor_in(scope.find(name)), encoding);
    for (const OnnxNode& node : graph.nodes) {
      const std::string source = scope.caller.empty() ? node.name : scope.caller;
      try {
        context_->set_source(source);
        run(resolve(node, scope), scope);
      } catch (const SymbolIsFixed&) {
        throw;
      } catch (const NodeError&) {
        throw;
      } catch (const Error& error) {
        throw NodeError(concat("the node ", source, " (", full_name(node), "): ", error.what()));
      }
    }
    std::vector<OnnxValue> outputs;
    for (const std::string& name : graph.outputs) {
      // A function makes only the optional outputs that its caller asks for.
      const bool absent = scope.outer == nullptr && scope.depth > 0 && !scope.values.contains(name);
      outputs.push_back(absent ? OnnxValue() : scope.find(name));
    }
    return outputs;
  }

 private:
  static OnnxNode resolve(OnnxNode node, const Scope& scope) {
    for (OnnxAttribute& attribute : node.attributes) {
      if (attribute.reference.empty()) continue;
      const auto given =
          std::ranges::find(scope.attributes, attribute.reference, &OnnxAttribute::name);
      if (given != scope.attributes.end()) attribute = {attribute.name, "", given->value};
    }
    std::erase_if(node.attributes, [](const auto& each) { return !each.reference.empty(); });
    return node;
  }

  void run(const OnnxNode& node, Scope& scope) {
    if (++calls_ > kMaxCalls) fail("the model unrolls to more than ", kMaxCalls, " nodes");
    std::vector<OnnxValue> inputs;
    inputs.reserve(node.inputs.size());
    for (const std::string& name : node.inputs) inputs.push_back(scope.find(name));
    for (const std::size_t i : node.repair.detached) inputs.at(i) = detach(tensor_in(inputs.at(i)));
    Passage passage{context_->source(), node.doubt};
    for (std::size_t i = 0; i < inputs.size() && !node.doubt.cause.empty(); ++i) {
      if (node.doubt.inputs.empty() || std::ranges::count(node.doubt.inputs, i) > 0)
        std::ranges::copy(tensors_in(inputs[i]), std::back_inserter(passage.operands));
    }
    const std::vector<OnnxValue> results = onnx_table().contains(full_name(node))
                                               ? run_importer(node, scope, std::move(inputs))
                                               : run_function(node, scope, std::move(inputs));
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      if (i >= results.size()) fail("its output ", i, " is not supported");
      scope.values[node.outputs[i]] = results[i];
    }
    if (passage.operands.empty()) return;
    for (const OnnxValue& result : results)
      std::ranges::copy(tensors_in(result), std::back_inserter(passage.results));
    passages_.push_back(std::move(passage));
  }

  std::vector<OnnxValue> run_importer(const OnnxNode& node, const Scope& scope,
                                      std::vector<OnnxValue> inputs) {
    const auto run_inner = [&](const OnnxGraph& graph, std::vector<OnnxValue> arguments) {
      const std::string source = context_->source();
      auto results =
          run(graph, {&scope, scope.opset, scope.depth + 1, scope.caller, scope.attributes},
              std::move(arguments));
      context_->set_source(source);
      return results;
    };
    OnnxCall call{*context_, node, std::move(inputs), scope.opset, model_->is_from_pytorch(),
                  run_inner};
    const Results results = import_at_any_batch(call);
    for (const OnnxAttribute& attribute : node.attributes) {
      if (std::ranges::count(call.read, attribute.name) == 0) {
        fail("the attribute '", attribute.name, "' is not supported");
      }
    }
    return results.values;
  }

  std::vector<OnnxValue> run_function(const OnnxNode& node, const Scope& scope,
                                      std::vector<OnnxValue> inputs) {
    std::optional<OnnxGraph> standard;
    const auto local = model_->functions.find(full_name(node));
    if (local == model_->functions.end()) {
      std::vector<std::optional<Type>> types;
      for (const OnnxValue& input : inputs) {
        types.emplace_back();
        if (input.index() != 0) types.back() = tensor_in(input).type();
      }
      standard = standard_function(node, scope.opset, types);
      if (!standard) fail("it is not supported with these inputs in opset ", scope.opset);
    }
    const OnnxGraph& body = standard ? *standard : local->second;
    Scope inner{nullptr, body.opset != 0 ? body.opset : scope.opset, scope.depth + 1,
                context_->source(), node.attributes};
    inner.attributes.insert(inner.attributes.end(), body.defaults.begin(), body.defaults.end());
    return run(body, std::move(inner), std::move(inputs));
  }

  const OnnxModel* model_;
  ImportContext* context_;
  std::int64_t calls_ = 0;
  std::vector<Passage> passages_;
};

Scope bind_weights(const OnnxWeights& weights, std::int64_t opset, ImportContext& context) {
  Scope scope{nullptr, opset};
  for (const std::string& note : weights.notes) context.note(note);
  for (const OnnxWeight& weight : weights.weights) {
    context.set_source(weight.name);
    if (!weight.transpose_of.empty()) {
      const Expr tied = tensor_in(scope.find(weight.transpose_of));
      if (Leaf* leaf = context.leaf_of(tied); leaf != nullptr && weight.name.starts_with("onnx::"))
        leaf->aliases.push_back(weight.name);
      scope.values[weight.name] = transpose(tied, 0, 1);
    } else if (weight.role == Role::constant && weight.tensor.type.shape.size() != 1) {
      scope.values[weight.name] = context.constant(weight.name, weight.tensor);
    } else {  // a vector may turn out to be running statistics, which start out uniform
      scope.values[weight.name] = context.weight(weight.role, weight.name, weight.tensor);
    }
  }
  return scope;
}

void record_update(ImportContext& context, const std::string& state, const OnnxValue& value) {
  if (context.options().inference) return;
  const Expr next = detach(tensor_in(value));
  const auto leaf = std::ranges::find(context.graph().leaves, state, &Leaf::name);
  if (leaf == context.graph().leaves.end() || leaf->role != Role::state ||
      context.graph().type(leaf->value) != next.type()) {
    fail("the model changes '", state, "', which is only supported for a buffer that no size ",
         "depends on");
  }
  context.graph().updates.push_back({state, next.id});
}

Expr output_tensor(ImportContext& context, const std::string& name, const OnnxValue& value) {
  if (const auto* x = std::get_if<Emulated>(&value)) {
    const EmulatedType& type = *x->encoding.type;
    context.note(concat("the output '", name, "' is ", type.name, ", and comes as ", type.carrier));
    return numbers_of(*x);
  }
  if (!std::holds_alternative<Expr>(value)) fail("the output '", name, "' is no tensor");
  return std::get<Expr>(value);
}

Graph translate(OnnxModel model, const ImportOptions& options, const std::string& failed = "",
                const std::string& reason = "") {
  const std::optional<Pruned> pruned = prune_unsupported(model, failed, reason);
  if (model.graph.opset < kOldestOpset || model.graph.opset > kNewestOpset) {
    fail("opset ", model.graph.opset, " is not supported: export it with one from ", kOldestOpset,
         " to ", kNewestOpset);
  }
  const OnnxWeights weights = take_weights(model, options);
  const std::vector<std::string> names = model.graph.outputs;
  if (names.empty()) fail("the model has no outputs");
  for (const auto& [state, value] : weights.updates) model.graph.outputs.push_back(value);
  const auto append = [&](ImportContext& context, const std::vector<Expr>& inputs) {
    Interpreter interpreter(model, context);
    const std::vector<OnnxValue> outputs =
        interpreter.run(model.graph, bind_weights(weights, model.graph.opset, context),
                        {inputs.begin(), inputs.end()});
    for (std::size_t i = 0; i < names.size(); ++i) {
      const bool numbered = names[i].find_first_not_of("0123456789") == std::string::npos;
      context.graph().outputs.push_back({names.size() == 1 && numbered ? "output" : names[i],
                                         output_tensor(context, names[i], outputs[i]).id});
    }
    std::size_t next = names.size();
    for (const auto& [state, value] : weights.updates)
      record_update(context, state, outputs[next++]);
    if (pruned) context.leave_out(pruned->outputs, pruned->reason, pruned->had_first);
    interpreter.refuse_doubted_gradients();
    refuse_computed_weights(weights, context.graph(), options);
  };
  return build_graph(model.inputs, options, append, FixedBatch::freed_if_proved);
}

bool has_operator(const OnnxModel& model, const std::string& op) {
  bool found = false;
  for (const OnnxNode& root : model.graph.nodes)
    visit_within(model, root, [&](const OnnxNode& node) { found = found || node.op == op; });
  return found;
}

Graph translate_or_prune(const OnnxModel& model, const ImportOptions& options) {
  const std::string suppression = "NonMaxSuppression";
  try {
    return translate(model, options);
  } catch (const IntentError&) {
    throw;
  } catch (const Error& error) {
    // What a detector does to its boxes must not stand in the way of its losses.
    if (!has_operator(model, suppression)) throw;
    try {
      return translate(model, options, suppression, error.what());
    } catch (const IntentError&) {
      throw;
    } catch (const Error&) {
      fail(error.what());
    }
  }
}

}  // namespace

Graph import_onnx(const OnnxModel& model, const ImportOptions& options) {
  // Rows that stay in their places are the first choice, since chunks of the batch pass through.
  try {
    return translate_or_prune(model, options);
  } catch (const Error&) {
    const auto has = [&](const char* op) { return has_operator(model, op); };
    if (!has("NonZero") && !has("Compress") && !has("NonMaxSuppression")) throw;
  }
  ImportOptions counting = options;
  counting.counts_rows = true;
  return translate_or_prune(model, counting);
}

std::vector<std::string> onnx_operators() {
  std::vector<std::string> names;
  for (const auto& [name, importer] : onnx_table()) names.push_back(name);
  return names;
}

}  // namespace koila
