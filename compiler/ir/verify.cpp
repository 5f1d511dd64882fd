#include "compiler/ir/verify.h"

#include <algorithm>

#include "compiler/ir/operator.h"
#include "runtime/support/fail.h"

namespace koila {

void verify(const Graph& graph) {
  // Most types are of values that are gone, so each is copied only when its value is made.
  Graph scratch{.types = std::vector<Type>(graph.types.size()), .hints = graph.hints};
  std::vector<bool> made(graph.types.size());
  const auto define = [&](ValueId id) {
    if (index(id) >= made.size() || made[index(id)]) fail("%", index(id), " is made twice");
    made[index(id)] = true;
    scratch.types[index(id)] = graph.type(id);
  };
  const auto use = [&](ValueId id) {
    if (index(id) >= made.size() || !made[index(id)]) fail("%", index(id), " is read too early");
  };

  Builder builder(scratch);
  for (const Leaf& leaf : graph.leaves) define(leaf.value);
  for (const Node& node : graph.nodes) {
    for (const ValueId operand : node.operands) use(operand);
    for (const ValueId result : node.results) define(result);
    const auto has_type = [&](ValueId id, const Type& type) { return graph.type(id) == type; };
    if (!std::ranges::equal(node.results, node.op->types(Typing(builder, node)), has_type)) {
      fail(node.op->name, " at ", label(node), " has the wrong result types");
    }
    if (node.body) verify(*node.body);
  }
  for (const Named& output : graph.outputs) use(output.value);
  for (const Named& update : graph.updates) use(update.value);
}

}  // namespace koila
