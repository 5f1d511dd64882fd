#include "passes/transform/attach_loss.h"

#include <algorithm>

#include "compiler/ir/operator.h"
#include "compiler/ops/math.h"

namespace koila {
namespace {

using Renaming = std::map<Symbol, Size>;

/// Substitutes all at once, since the two files may use one name for different sizes.
Size renamed(Size size, const Renaming& renaming) {
  const auto stand_in = [](Symbol symbol) { return Symbol("$" + symbol.name()); };
  for (const auto& [symbol, value] : renaming) size = size.substitute(symbol, stand_in(symbol));
  for (const auto& [symbol, value] : renaming) size = size.substitute(stand_in(symbol), value);
  return size;
}

Shape renamed(Shape shape, const Renaming& renaming) {
  for (Size& size : shape) size = renamed(size, renaming);
  return shape;
}

/// The loss's symbols in the model's terms. Those that no connection fixes are added to the model.
Renaming match_symbols(Builder& builder, const Graph& loss,
                       const std::map<std::string, ValueId>& connections) {
  Renaming renaming;
  for (const Leaf& leaf : loss.leaves) {
    const auto fed = connections.find(leaf.name);
    if (leaf.role != Role::input || fed == connections.end()) continue;
    const Shape& wanted = loss.type(leaf.value).shape;
    const Type given = builder[fed->second].type();
    if (wanted.size() != given.shape.size() || given.dtype != loss.type(leaf.value).dtype) {
      fail("--loss-model: its input '", leaf.name, "' is ", loss.type(leaf.value),
           ", and the model gives ", given);
    }
    for (std::size_t d = 0; d < wanted.size(); ++d) {
      if (const auto symbol = wanted[d].symbol()) renaming.try_emplace(*symbol, given.shape[d]);
    }
  }
  for (const auto& [name, hint] : loss.hints) {
    if (!renaming.contains(Symbol(name))) builder.graph().hints.try_emplace(name, hint);
  }
  return renaming;
}

ValueId adopt_leaf(Builder& builder, Leaf leaf, const Type& type) {
  Graph& graph = builder.graph();
  if (is_weight(leaf.role)) leaf.name = "loss." + leaf.name;
  leaf.frozen = true;  // or the optimiser would lower the loss by changing it
  const auto shared = std::ranges::find_if(graph.leaves, [&](const Leaf& other) {
    return other.role == leaf.role && other.name == leaf.name;
  });
  if (shared != graph.leaves.end()) {
    if (is_weight(leaf.role))
      fail("--loss-model: the model already has a weight '", leaf.name, "'");
    return shared->value;
  }
  return builder.leaf(std::move(leaf), type).id;
}

}  // namespace

std::map<std::string, ValueId> loss_connections(const Graph& model, const Graph& loss) {
  std::map<std::string, ValueId> connections;
  for (const Leaf& leaf : loss.leaves) {
    const auto output = std::ranges::find(model.outputs, leaf.name, &Named::name);
    if (leaf.role == Role::input && output != model.outputs.end())
      connections[leaf.name] = output->value;
  }
  const auto first = std::ranges::find(loss.leaves, Role::input, &Leaf::role);
  if (first == loss.leaves.end() || model.outputs.empty())
    fail("--loss-model: it takes no output of the model");
  if (connections.empty()) connections[first->name] = model.outputs[0].value;
  return connections;
}

Graph attach_loss(Graph model, const Graph& loss) {
  if (loss.outputs.size() != 1 || product(loss.type(loss.outputs[0].value).shape) != 1) {
    fail("--loss-model: it must have one output, a scalar");
  }
  if (loss.control) fail("--loss-model: its sizes or branches must not depend on the data");
  Builder builder(model);
  builder.set_source("--loss-model");
  const auto connections = loss_connections(model, loss);
  const Renaming renaming = match_symbols(builder, loss, connections);
  std::vector<ValueId> values(loss.types.size());
  for (const Leaf& leaf : loss.leaves) {
    const Type type{loss.type(leaf.value).dtype, renamed(loss.type(leaf.value).shape, renaming)};
    const auto fed = leaf.role == Role::input ? connections.find(leaf.name) : connections.end();
    const ValueId value = fed != connections.end() ? fed->second : adopt_leaf(builder, leaf, type);
    if (model.type(value) != type) {
      fail("--loss-model: its input '", leaf.name, "' is ", type, ", and the model gives ",
           model.type(value), ". Export both with the same dynamic axes");
    }
    values[index(leaf.value)] = value;
  }
  const auto first_stream = std::ssize(model.types);
  for (Node node : loss.nodes) {
    for (ValueId& operand : node.operands) operand = values[index(operand)];
    for_each_size(node.attributes, [&](Size& size) { size = renamed(size, renaming); });
    // Random streams are numbered within a file, and the two files must not share one.
    if (node.op->random)
      node.attributes["stream"] = Signature(loss, node).get<Size>("stream") + first_stream;
    const std::vector<ValueId> results = builder.clone(node, node.operands);
    for (std::size_t i = 0; i < results.size(); ++i) values[index(node.results[i])] = results[i];
  }
  for (const Guard& guard : loss.guards) {
    model.guards.push_back(
        {renamed(guard.left, renaming), renamed(guard.right, renaming), guard.equal, guard.source});
  }
  for (const auto& [name, value] : loss.updates)
    model.updates.push_back({"loss." + name, values[index(value)]});
  std::erase_if(model.outputs, [](const Named& output) { return output.name == "loss"; });
  model.outputs.push_back({"loss", values[index(loss.outputs[0].value)]});
  return model;
}

}  // namespace koila
