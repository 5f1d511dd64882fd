#include "compiler/ir/verify.h"

#include "compiler/ir/operator.h"
#include "runtime/support/fail.h"

namespace koila {

void verify(const Graph& graph) {
  std::vector<bool> made(graph.types.size());
  const auto define = [&](ValueId id) {
    if (index(id) >= made.size() || made[index(id)]) fail("%", index(id), " is made twice");
    made[index(id)] = true;
  };
  const auto use = [&](ValueId id) {
    if (index(id) >= made.size() || !made[index(id)]) fail("%", index(id), " is read too early");
  };

  Graph scratch{.types = graph.types, .hints = graph.hints};
  Builder builder(scratch);
  for (const Leaf& leaf : graph.leaves) define(leaf.value);
  for (const Node& node : graph.nodes) {
    for (const ValueId operand : node.operands) use(operand);
    std::vector<Type> types;
    for (const ValueId result : node.results) {
      define(result);
      types.push_back(graph.type(result));
    }
    if (types != node.op->types(Typing(builder, node))) {
      fail(node.op->name, " at ", label(node), " has the wrong result types");
    }
    if (node.body) verify(*node.body);
  }
  for (const Named& output : graph.outputs) use(output.value);
  for (const Named& update : graph.updates) use(update.value);
}

}  // namespace koila
