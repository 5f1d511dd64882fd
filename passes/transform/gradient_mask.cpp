#include "passes/transform/gradient_mask.h"

#include <algorithm>

#include "compiler/ir/operator.h"
#include "compiler/ops/math.h"

namespace koila {
namespace {

/// It adds up products of its operands' elements. An opaque gradient may also divide by them.
bool is_sum(const Operator& op) { return op.combiner == Sink::sum && !op.is(Builtin::opaque); }

/// What `split_accumulation` looks through, on its way from a store to the sums.
bool only_moves_or_adds(const Operator& op) {
  return op.view || op.is(Builtin::cast) || op.opcode == Opcode::add || op.is(Builtin::cat);
}

}  // namespace

Expr GradientMask::apply(Expr gradient, const OutputSet& from) {
  return where(none_used(from), scalar_like(gradient, 0.0), gradient);
}

Expr GradientMask::apply_before_sums(Expr gradient, const OutputSet& from) {
  const std::pair key(gradient.id, none_used(from).id);
  if (const auto known = masked_.find(key); known != masked_.end()) return known->second;
  Builder& builder = *gradient.builder;
  const Node* made = builder.producer(gradient.id);
  if (made == nullptr || made->results.size() > 1 ||
      !(is_sum(*made->op) || only_moves_or_adds(*made->op)))
    return masked_[key] = apply(gradient, from);

  const Node node = *made;
  return masked_[key] = builder.clone_with(node, [&](ValueId id) {
    const Expr x = builder[id];
    if (!is_floating(x.dtype())) return x;
    return is_sum(*node.op) ? apply(x, from) : apply_before_sums(x, from);
  })[0];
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

}  // namespace koila
