// Runs an AtenProgram: Python's values and control flow at once, and tensors into the graph.

#include <algorithm>
#include <array>
#include <set>
#include <unordered_map>

#include "compiler/import/compose/probe.h"
#include "compiler/import/torch/aten/assumptions.h"
#include "compiler/import/torch/aten/call.h"
#include "compiler/ir/operator.h"
#include "compiler/ops/custom_gradient.h"

namespace koila {
namespace {

constexpr std::int64_t kMaxCalls = 5'000'000;
constexpr int kMaxNesting = 64;

/// Arguments that say where and how a result is stored or computed, and not what it is.
constexpr std::array<std::string_view, 14> kStorageArguments{
    "allow_tf32",    "benchmark",  "copy",     "cudnn_enable", "cudnn_enabled",
    "deterministic", "device",     "implicit", "layout",       "memory_format",
    "non_blocking",  "pin_memory", "sparse",   "sparse_grad"};

const std::map<std::string, AtenImporter, std::less<>>& importers() {
  static const AtenTable all = [] {
    AtenTable table;
    for (const auto add :
         {add_aten_indexing, add_aten_layers, add_aten_losses, add_aten_pointwise, add_aten_python,
          add_aten_recorded, add_aten_reductions, add_aten_sources, add_aten_transformer,
          add_aten_views, add_aten_windows}) {
      add(table);
    }
    return table;
  }();
  return all.importers;
}

/// These run their block once. The second is `with torch.no_grad()`.
bool is_call(const std::string& op) { return op == "prim::Call" || op == "prim::NoGrad"; }

bool is_control(const std::string& op) {
  return op == "prim::If" || op == "prim::Loop" || is_call(op);
}

/// The operator that this one does in place, or else this one.
std::string pure_form(const std::string& op) {
  if (op.starts_with("aten::__i") && !importers().contains(op)) return "aten::__" + op.substr(9);
  return op.ends_with("_") && !op.ends_with("__") ? op.substr(0, op.size() - 1) : op;
}

bool is_supported(const std::string& op) {
  return is_control(op) || importers().contains(pure_form(op)) || can_be_opaque(pure_form(op));
}

/// Scripts hold branches that never run, so only those outside any branch count.
void collect_unsupported(const AtenBlock& block, std::set<std::string>& names) {
  for (const AtenNode& node : block.nodes) {
    if (!is_supported(node.op)) names.insert(node.op);
    if (is_call(node.op)) collect_unsupported(node.blocks[0], names);
  }
}

void check_supported(const AtenBlock& block) {
  std::set<std::string> names;
  collect_unsupported(block, names);
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  if (!names.empty()) fail("these operators are not supported: ", text);
}

/// Removes an argument that no importer reads, and returns it or None.
AtenValue take_tensor(AtenCall& call, std::string_view name) {
  const auto found = std::ranges::find(call.arguments, name, &AtenArgument::name);
  if (found == call.arguments.end() || !is_tensor(found->value)) return {};
  AtenValue out = found->value;
  call.arguments.erase(found);
  return out;
}

/// A recorded draw has a seed of its own, so that it is the same in every plan that holds it.
void reseed(Expr seed, std::size_t first_node) {
  std::int64_t stream = 0;
  for (Node& node : std::span(seed.builder->graph().nodes).subspan(first_node)) {
    if (!node.op->random) continue;
    node.operands[0] = seed.id;
    node.attributes["stream"] = Size(stream++);
  }
}

const AtenArgument* first_unread(const AtenCall& call) {
  for (std::size_t i = 0; i < call.arguments.size(); ++i) {
    const AtenArgument& argument = call.arguments[i];
    if (!call.read[i] && !argument.value.is_none() &&
        std::ranges::count(kStorageArguments, argument.name) == 0) {
      return &argument;
    }
  }
  return nullptr;
}

AtenValue import_wide(const AtenImporter& importer, AtenCall& call) {
  std::vector<AtenValue> tensors;
  for (const AtenArgument& argument : call.arguments) {
    if (is_tensor(argument.value)) tensors.push_back(argument.value);
  }
  const DType dtype = call.result_type(tensors);
  AtenCall wide = call;
  for (AtenArgument& argument : wide.arguments) {
    if (!is_tensor(argument.value)) continue;
    const Expr x = call.tensor(argument.value);
    argument.value = AtenResult(cast(x, accumulator_type(x.dtype()))).value;
  }
  AtenValue result = importer.import(wide).value;
  call.read = wide.read;
  if (dtype == accumulator_type(dtype)) return result;
  if (is_tensor(result)) return AtenResult(cast(call.tensor(result), dtype)).value;
  std::vector<Expr> results = call.tensors(result);
  for (Expr& y : results) y = cast(y, dtype);
  return AtenResult(results).value;
}

/// PyTorch has special rules for a tensor with no dimensions or no elements, such as that its
/// dimension 0 can be named. Where an importer lacks one, LibTorch has little work to do.
bool is_degenerate(AtenCall& call) {
  return std::ranges::any_of(call.arguments, [&](const AtenArgument& argument) {
    if (!is_tensor(argument.value)) return false;
    const Shape shape = call.tensor(argument.value).shape();
    return product(shape) == 0 || (shape.empty() && &argument == call.arguments.data());
  });
}

/// None where the call is left to LibTorch.
std::optional<AtenValue> try_importer(const std::string& op, const AtenImporter& importer,
                                      AtenCall& call) try {
  AtenValue result = importer.wide ? import_wide(importer, call) : importer.import(call).value;
  const AtenArgument* unread = first_unread(call);
  if (unread == nullptr) return result;
  if (!can_be_opaque(op)) fail("the argument '", unread->name, "' is not supported");
  return {};
} catch (const SymbolIsFixed&) {
  throw;
} catch (const Error&) {
  if (!can_be_opaque(op) || !is_degenerate(call)) throw;
  return {};
}

class Interpreter {
 public:
  explicit Interpreter(ImportContext& context) : context_(&context) {}

  void bind(AtenVariable variable, AtenValue value) { values_[variable.id] = std::move(value); }

  std::vector<AtenValue> run(const AtenBlock& block, const std::vector<AtenValue>& inputs) {
    if (inputs.size() != block.inputs.size()) fail("a block has the wrong number of inputs");
    for (std::size_t i = 0; i < inputs.size(); ++i) bind(block.inputs[i], inputs[i]);
    for (const AtenNode& node : block.nodes) {
      if (++calls_ > kMaxCalls) fail("the model unrolls to more than ", kMaxCalls, " nodes");
      context_->set_source(node.source);
      AtenCall call{*context_, "", node.arguments, std::vector<bool>(node.arguments.size())};
      AtenValue result;
      const auto prepare = [&] {
        for (AtenArgument& argument : call.arguments) argument.value = resolve(argument.value);
        if (!is_control(node.op)) result = run_importer(node, call);
      };
      at_node(node, prepare);
      if (is_control(node.op)) result = list_of(run_control(node, call));
      at_node(node, [&] { bind_results(node, result); });
    }
    std::vector<AtenValue> outputs;
    outputs.reserve(block.outputs.size());
    for (const AtenValue& output : block.outputs) outputs.push_back(resolve(output));
    return outputs;
  }

  /// Lists are copied, so that a program's own are never changed.
  AtenValue resolve(const AtenValue& value) {
    if (const auto* variable = value.as<AtenVariable>()) {
      const auto found = values_.find(variable->id);
      if (found == values_.end()) fail("it reads a value that nothing before it makes");
      return found->second;
    }
    if (value.as<std::shared_ptr<AtenList>>() == nullptr) return value;
    AtenList list = items_of(value);
    for (AtenValue& item : list.items) item = resolve(item);
    return list_of(std::move(list.items), std::move(list.keys));
  }

 private:
  template <class Work>
  static void at_node(const AtenNode& node, const Work& work) {
    try {
      work();
    } catch (const SymbolIsFixed&) {
      throw;
    } catch (const Error& error) {
      fail("the node ", node.source, " (", node.op, "): ", error.what());
    }
  }

  void bind_results(const AtenNode& node, const AtenValue& result) {
    const std::vector<AtenValue> each =
        node.unpacks || is_control(node.op) ? items_of(result).items : std::vector{result};
    if (each.size() < node.results.size() ||
        (node.op == "prim::ListUnpack" && each.size() > node.results.size())) {
      fail("it gives ", each.size(), " results, where the model has ", node.results.size());
    }
    for (std::size_t i = 0; i < node.results.size(); ++i) bind(node.results[i], each[i]);
  }

  AtenValue run_importer(const AtenNode& node, AtenCall& call) {
    if (!is_supported(node.op)) fail("this operator is not supported");
    const std::string op = pure_form(node.op);
    call.op = op.starts_with("aten::") ? op.substr(6) : op;
    call.in_place = op != node.op;
    // Wherever the default type is asked for, it becomes the result's.
    call.default_dtype = node.result_dtype.value_or(DType::f32);
    AtenValue out = take_tensor(call, "out");
    const AtenValue seed = take_tensor(call, "seed");
    const std::size_t first_node = context_->graph().nodes.size();
    const auto found = importers().find(op);
    const auto imported =
        found != importers().end() ? try_importer(op, found->second, call) : std::nullopt;
    AtenValue result = imported ? *imported : import_opaque(call).value;
    if (is_tensor(seed)) reseed(call.tensor(seed), first_node);
    const Aliasing aliasing = imported ? found->second.aliasing : Aliasing::fresh;
    if (const auto* target = out.as<std::shared_ptr<AtenTensor>>()) {
      if (call.tensor(out).shape() != call.tensor(result).shape())
        fail("it would resize its `out`");
      write(**target, call.tensor(result), true);
      return out;
    }
    const auto* first = call.at(0).as<std::shared_ptr<AtenTensor>>();
    if (call.in_place) {
      if (first == nullptr) fail("it is only supported in place on a tensor");
      if (aliasing != Aliasing::fresh) {
        (*first)->change_view(*context_, call.tensor(result), aliasing);
        return call.at(0);
      }
      write(**first, call.tensor(result), no_grad_);
      return call.at(0);
    }
    if (aliasing != Aliasing::fresh && first != nullptr) {
      for (const AtenValue& each :
           is_tensor(result) ? std::vector{result} : items_of(result).items) {
        (*each.as<std::shared_ptr<AtenTensor>>())->derive_from(*context_, *first, aliasing);
      }
    }
    return result;
  }

  /// Autograd does not see a write that is made under no_grad, or through `out`: the gradient of
  /// what was there before goes on.
  void write(AtenTensor& target, Expr value, bool unseen) {
    const Expr old = target.read(*context_);
    value = broadcast_to(cast(value, old.dtype()), old.shape());
    target.write(*context_, unseen ? with_gradient_of(value, old) : value);
  }

  std::vector<AtenValue> run_without_gradients(const AtenNode& node, AtenCall& call,
                                               const std::vector<AtenValue>& inputs) {
    const bool before = std::exchange(no_grad_, true);
    std::vector<AtenValue> outputs = run(node.blocks[0], inputs);
    no_grad_ = before;
    for (AtenValue& output : outputs) {
      const auto* made = output.as<std::shared_ptr<AtenTensor>>();
      const auto is_same = [&](const AtenValue& input) {
        return is_tensor(input) && *input.as<std::shared_ptr<AtenTensor>>() == *made;
      };
      if (made == nullptr || std::ranges::any_of(inputs, is_same)) continue;
      const auto apart = std::make_shared<AtenTensor>(detach(call.tensor(output)));
      apart->derive_from(*context_, *made, Aliasing::view);
      output = {apart};
    }
    return outputs;
  }

  std::vector<AtenValue> run_control(const AtenNode& node, AtenCall& call) {
    std::vector<AtenValue> inputs;
    inputs.reserve(call.arguments.size());
    for (const AtenArgument& argument : call.arguments) inputs.push_back(argument.value);
    if (node.blocks.size() != (node.op == "prim::If" ? 2 : 1)) fail(node.source, " lacks its body");
    if (node.op == "prim::Call") return run(node.blocks[0], inputs);
    if (node.op == "prim::NoGrad") return run_without_gradients(node, call, inputs);
    bool holds = false;
    if (node.op == "prim::If") {
      at_node(node, [&] { holds = call.truth(call.at(0)); });
      return run(node.blocks[holds ? 0 : 1], {inputs.begin() + 1, inputs.end()});
    }
    // A loop takes its longest count, a condition and its state; its body gives the last two anew.
    const Size count = call.size(call.at(0));
    inputs.erase(inputs.begin());
    for (std::int64_t i = 0;; ++i) {
      at_node(node, [&] {
        holds = i < fixed(*context_, count) && call.truth(inputs.at(0)) &&
                step_count(*context_, i + 1) > 0;
      });
      if (!holds) return {inputs.begin() + 1, inputs.end()};
      inputs[0] = {Size(i)};
      inputs = run(node.blocks[0], inputs);
    }
  }

  ImportContext* context_;
  std::unordered_map<std::size_t, AtenValue> values_;
  std::int64_t calls_ = 0;
  bool no_grad_ = false;
};

/// Items are named by their keys or their positions: "logits", "output.0", "losses.box".
void add_outputs(ImportContext& context, const AtenValue& value, const std::string& name,
                 int depth) {
  if (depth > kMaxNesting || std::ssize(context.graph().outputs) > kMaxSteps)
    fail("the model has too many outputs");
  if (const auto* tensor = value.as<std::shared_ptr<AtenTensor>>()) {
    const Expr x = (*tensor)->read(context);
    context.graph().outputs.push_back({name, x.id});
  }
  if (value.as<std::shared_ptr<AtenList>>() == nullptr) return;
  const AtenList& list = items_of(value);
  for (std::size_t i = 0; i < list.items.size(); ++i) {
    std::string own = list.items.size() == 1 ? name : concat(name, ".", i);
    if (!list.keys.empty()) own = depth == 0 ? list.keys[i] : concat(name, ".", list.keys[i]);
    add_outputs(context, list.items[i], own, depth + 1);
  }
}

/// A buffer that the program writes is state, and so are BatchNorm's statistics.
void record_write(ImportContext& context, Expr first, Expr last) {
  Leaf& leaf = *context.leaf_of(first);
  if (first.id == last.id) {
    if (leaf.role == Role::state && !context.is_statistic(first)) leaf.role = Role::constant;
    return;
  }
  if (leaf.role != Role::state || context.is_statistic(first)) {
    fail("the model changes '", leaf.name,
         "' in place, which is only supported for a buffer that no size depends on");
  }
  if (!context.options().inference) context.graph().updates.push_back({leaf.name, detach(last).id});
}

void translate(const AtenProgram& program, ImportContext& context, const std::vector<Expr>& inputs,
               Shape* sizes) {
  for (const std::string& note : program.notes) context.note(note);
  for (const std::string& condition : program.assumptions) assume(context, condition);
  Interpreter interpreter(context);
  std::vector<std::pair<Expr, std::shared_ptr<AtenTensor>>> leaves;
  for (const AtenWeight& weight : program.weights) {
    context.set_source(weight.name);
    const Expr x = weight.role == Role::constant
                       ? context.constant(weight.name, weight.tensor)
                       : context.weight(weight.role, weight.name, weight.tensor);
    const auto tensor = std::make_shared<AtenTensor>(x);
    interpreter.bind(weight.variable, {tensor});
    if (weight.role == Role::constant) continue;
    context.leaf_of(x)->aliases = weight.aliases;
    leaves.emplace_back(x, tensor);
  }
  const AtenResult given(inputs);
  add_outputs(context, interpreter.run(program.body, items_of(given.value).items).at(0), "output",
              0);
  if (context.graph().outputs.empty()) fail("the model returns no tensor");
  if (sizes != nullptr) {
    *sizes =
        AtenCall{context, "", {{"all", interpreter.resolve(program.sizes)}}, {false}}.sizes("all");
  }
  for (const auto& [first, tensor] : leaves) record_write(context, first, tensor->read(context));
}

}  // namespace

Graph import_aten(const AtenProgram& program, const ImportOptions& options, Shape* sizes) {
  if (sizes == nullptr) check_supported(program.body);
  return build_graph(program.inputs, options,
                     [&](ImportContext& context, const std::vector<Expr>& inputs) {
                       translate(program, context, inputs, sizes);
                     });
}

std::vector<std::string> aten_operators() {
  std::vector<std::string> names;
  for (const auto& [name, importer] : importers()) {
    if (name.starts_with("aten::")) names.push_back(name.substr(6));
  }
  return names;
}

}  // namespace koila
