#include "passes/transform/gradient_mask.h"

#include <algorithm>

#include "compiler/ir/operator.h"
#include "compiler/ops/math.h"
#include "compiler/ops/opaque.h"

namespace koila {
namespace {

/// It adds up products of its operands' elements. An opaque gradient may also divide by them.
bool is_sum(const Operator& op) {
  return op.combiner == Sink::sum && !op.name.starts_with(kOpaque);
}

/// What `split_accumulation` looks through, on its way from a store to the sums.
bool only_moves_or_adds(const Operator& op) {
  return op.view || op.builtin == Operator::Builtin::cast || op.opcode == Opcode::add ||
         op.name == "aten::cat";
}

}  // namespace

Expr GradientMask::apply(Expr gradient, const OutputSet& from) {
  return where(none_used(from), scalar_like(gradient, 0.0), gradient);
}

Expr GradientMask::apply_before_sums(Expr gradient, const OutputSet& from) {
  const std::pair key(gradient.id, none_used(from).id);
  if (const auto known = masked_.find(key); known != masked_.end()) return known->second;
  const std::optional<Node> node = producer(gradient);
  if (!node || node->results.size() > 1 || !(is_sum(*node->op) || only_moves_or_adds(*node->op)))
    return masked_[key] = apply(gradient, from);

  Builder& builder = *gradient.builder;
  std::vector<ValueId> operands = node->operands;
  for (ValueId& id : operands) {
    if (!is_floating(builder[id].dtype())) continue;
    id = (is_sum(*node->op) ? apply(builder[id], from) : apply_before_sums(builder[id], from)).id;
  }
  return masked_[key] = builder[builder.clone(*node, operands)[0]];
}

Expr GradientMask::none_used(const OutputSet& outputs) {
  const auto [known, added] = conditions_.try_emplace(outputs, scalar_like(unused_, 1.0));
  // A run at a time, since a recurrence with an output for each step has many long sets.
  for (auto end = outputs.begin(); added;) {
    const auto start = std::find(end, outputs.end(), true);
    if (start == outputs.end()) break;
    end = std::find(start, outputs.end(), false);
    const Expr run = amin(narrow(unused_, 0, start - outputs.begin(), end - start), {0});
    known->second = pointwise("logical_and", {known->second, reshape(run, {})});
  }
  return known->second;
}

std::optional<Node> GradientMask::producer(Expr x) {
  const std::vector<Node>& nodes = x.builder->graph().nodes;
  for (; indexed_ < nodes.size(); ++indexed_) {
    for (const ValueId result : nodes[indexed_].results) producers_[result] = indexed_;
  }
  const auto found = producers_.find(x.id);
  return found == producers_.end() ? std::nullopt : std::optional(nodes[found->second]);
}

}  // namespace koila
