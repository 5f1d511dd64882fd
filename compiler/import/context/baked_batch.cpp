#include "compiler/import/context/baked_batch.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <set>

#include "compiler/ir/operator.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// A number that the model's own code adds or multiplies by, outside any layer's formula.
struct Number {
  double value = 0;
  bool scales = false;
  bool divides = false;
  bool of_whole_batch = false;  // what it acts on is no longer each sample's own
};

bool is_arithmetic(const Node& node) {
  const std::optional<Opcode> code = node.op->opcode;
  return code == Opcode::add || code == Opcode::sub || code == Opcode::mul || code == Opcode::div;
}

/// The sources that do more than arithmetic.
std::set<std::string> layers_of(const Graph& graph) {
  std::set<std::string> sources;
  for (const Node& node : graph.nodes) {
    if (!node.op->is_free() && !node.op->is(Builtin::cast) && !is_arithmetic(node))
      sources.insert(node.source);
  }
  return sources;
}

/// What all of a value's elements are, if they are known and the same.
std::optional<Scalar> uniform_value(ImportContext& context, Expr x) {
  if (const Elements* known = context.known(x)) {
    const bool same = !known->empty() && std::ranges::count(*known, known->front()) ==
                                             static_cast<std::ptrdiff_t>(known->size());
    return same ? std::optional(known->front()) : std::nullopt;
  }
  const Node* node = context.producer_of(x);
  while (node != nullptr && (node->op->view || node->op->is(Builtin::cast)))
    node = context.producer_of(context[node->operands[0]]);
  if (node == nullptr || !node->op->is(Builtin::full)) return {};
  return literal_of(*node);
}

std::optional<double> as_number(const std::optional<Scalar>& scalar) {
  if (!scalar) return {};
  const Size* size = std::get_if<Size>(&*scalar);
  if (size == nullptr) return std::get<double>(*scalar);
  return size->constant() ? std::optional(static_cast<double>(*size->constant())) : std::nullopt;
}

std::optional<std::string> find_number(ImportContext& context,
                                       const std::function<bool(const Number&)>& is_suspect) {
  const Graph& graph = context.graph();
  const std::set<std::string> layers = layers_of(graph);
  std::vector<bool> of_inputs(graph.types.size());
  for (const Leaf& leaf : graph.leaves) of_inputs[index(leaf.value)] = leaf.role == Role::input;
  for (const Node& node : graph.nodes) {
    const bool reads_inputs =
        std::ranges::any_of(node.operands, [&](ValueId x) -> bool { return of_inputs[index(x)]; });
    for (const ValueId result : node.results) of_inputs[index(result)] = reads_inputs;
    if (!is_arithmetic(node) || layers.contains(node.source)) continue;
    const Type& type = graph.type(node.results[0]);
    const auto left = uniform_value(context, context[node.operands[0]]);
    const auto right = uniform_value(context, context[node.operands[1]]);
    const std::optional<double> value = as_number(left ? left : right);
    if (!is_floating(type.dtype) || !value || (left && right)) continue;
    const Size count = product(type.shape);
    const bool is_quotient = node.op->opcode == Opcode::div;
    if (is_suspect({*value, is_quotient || node.op->opcode == Opcode::mul, is_quotient && right,
                    count == 1 || (count.constant() && reads_inputs)})) {
      return concat("the number ", *value, " at the node ", node.source,
                    " may have been worked out from the batch size");
    }
  }
  return {};
}

bool is_near(double a, double b) {
  constexpr double kFloatRounding = 1e-6;
  return std::abs(a - b) <= kFloatRounding * b;
}

/// Scaling by 1/8 is scaling by 8.
double factor_of(const Number& number) {
  const double magnitude = std::abs(number.value);
  return std::max(magnitude, 1 / magnitude);
}

/// A count of the batch's elements, or one of the usual corrections of it.
bool counts_batch(const Number& number, double batch) {
  constexpr double kLargestCount = 1e5;  // above it, rounding makes any number a multiple
  const double factor = factor_of(number);
  const double multiple = std::round(factor / batch) * batch;
  return number.scales && factor < kLargestCount * batch &&
         (is_near(factor, multiple) || (batch > 2 && is_near(factor, batch - 1)) ||
          is_near(factor, std::sqrt(batch)));
}

}  // namespace

std::optional<std::string> find_baked_batch(ImportContext& context, Symbol batch,
                                            std::int64_t exported) {
  const bool has_total = std::ranges::any_of(context.graph().outputs, [&](const Named& output) {
    return !product(context.graph().type(output.value).shape).symbols().contains(batch);
  });
  // A result of the whole batch may depend on its size in any way. Where each sample has results of
  // its own, it gets what the file gives it.
  return find_number(context, [&](const Number& number) {
    if (has_total) return true;
    return exported == 1 ? number.divides && number.value == 1
                         : counts_batch(number, static_cast<double>(exported));
  });
}

std::optional<std::string> find_traced_batch(ImportContext& context, Symbol batch,
                                             std::int64_t traced) {
  for (const Node& node : context.graph().nodes) {
    if (traced == 1 || !node.op->is(Builtin::reshape)) continue;
    const Shape& from = context.graph().type(node.operands[0]).shape;
    const Shape& to = context.graph().type(node.results[0]).shape;
    if (!from.empty() && !to.empty() && from[0] == Size(batch) && to[0] == traced)
      return concat("the node ", node.source, " makes ", traced, " rows of any batch");
  }
  const auto size = static_cast<double>(traced);
  return find_number(context, [&](const Number& number) {
    if (number.of_whole_batch) return counts_batch(number, size);
    // Layers are full of halves and doubles.
    if (traced <= 2) return number.divides && number.value == size;
    return number.scales && is_near(factor_of(number), size);
  });
}

}  // namespace koila
