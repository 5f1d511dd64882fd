#include "passes/transform/differentiate.h"

#include <algorithm>
#include <ranges>
#include <utility>

#include "compiler/ir/operator.h"
#include "compiler/ops/effects.h"
#include "compiler/ops/math.h"
#include "passes/transform/gradient_mask.h"
#include "passes/transform/objective.h"
#include "runtime/plan/unused_outputs.h"

namespace koila {
namespace {

std::vector<bool> depends_on(const Graph& graph, const std::vector<ValueId>& variables) {
  std::vector<bool> varies(graph.types.size());
  for (const ValueId variable : variables) varies[index(variable)] = true;
  for (const Node& node : graph.nodes) {
    if (std::ranges::none_of(node.operands, [&](ValueId id) { return varies[index(id)]; }))
      continue;
    for (const ValueId result : node.results)
      varies[index(result)] = is_floating(graph.type(result).dtype);
  }
  return varies;
}

/// The values that no input has a part in: weights, and what is made from weights alone.
std::vector<bool> made_from_weights(const Graph& graph) {
  std::vector<bool> weights(graph.types.size());
  for (const Leaf& leaf : graph.leaves) weights[index(leaf.value)] = leaf.role != Role::input;
  for (const Node& node : graph.nodes) {
    const bool all =
        std::ranges::all_of(node.operands, [&](auto id) { return weights[index(id)]; });
    for (const ValueId result : node.results) weights[index(result)] = all;
  }
  return weights;
}

void include(OutputSet& set, const OutputSet& more) {
  set.resize(std::max(set.size(), more.size()));
  for (std::size_t i = 0; i < more.size(); ++i) set[i] = set[i] || more[i];
}

/// For each forward value, the outputs whose gradients reach it. The sets are empty unless the
/// caller's loss has several outputs to choose from.
using OutputReach = std::vector<OutputSet>;

class Differentiator {
 public:
  /// It masks a contribution where it joins those of other outputs, as far as `reach` knows them.
  Differentiator(Graph& graph, const std::vector<ValueId>& variables, OutputReach& reach)
      : graph_(graph),
        builder_(graph),
        forward_(graph.nodes),
        varies_(depends_on(graph, variables)),
        weights_(made_from_weights(graph)),
        reach_(reach),
        gradients_(graph.types.size()) {}

  void store_results(bool backward) {
    std::vector<Expr> handed_over;
    std::vector<ValueId> handed_values;
    for (const auto& [name, value] : std::exchange(graph_.updates, {}))
      keep(Role::update, name, value);
    for (const auto& [name, value] : std::exchange(graph_.outputs, {})) {
      if (name == kLossOutput) {
        keep(Role::loss, "loss", value);
        contribute(value, loss_gradient(builder_[value]), {});
        backward = false;
      } else if (const Expr leaf = keep(Role::output, name, value); is_floating(leaf.dtype())) {
        handed_over.push_back(leaf);
        handed_values.push_back(value);
        handed_names_.push_back(name);
      }
    }
    if (backward) pause(handed_over, handed_values);
  }

  void propagate() {
    for (const Node& node : std::views::reverse(forward_)) {
      Gradients known;
      for (const ValueId result : node.results) known.push_back(gradients_[index(result)]);
      if (std::ranges::none_of(known, &std::optional<Expr>::has_value)) continue;
      if (node.op->stops_gradient) continue;
      if (!node.op->gradient) fail(node.op->name, " at ", node.source, " has no gradient");
      // The gradients of a node's results join in its rule.
      OutputSet from;
      for (const ValueId result : node.results) include(from, reach_[index(result)]);
      for (const ValueId result : node.results) reach_[index(result)] = from;
      builder_.set_source(node.source, Phase::backward);
      const Gradients made = node.op->gradient(Backward(builder_, node, std::move(known)));
      for (std::size_t i = 0; i < std::min(made.size(), node.operands.size()); ++i) {
        if (const auto& gradient = made[i]) contribute(node.operands[i], *gradient, from);
      }
    }
  }

  void store_gradients(const std::vector<ValueId>& variables) {
    std::vector<std::string> unused;
    for (const ValueId variable : variables) {
      const Leaf leaf = *std::ranges::find(graph_.leaves, variable, &Leaf::value);
      const bool parameter = leaf.role == Role::parameter;
      const auto& gradient = gradients_[index(variable)];
      if (!gradient && parameter) {
        unused.push_back(leaf.name);
        continue;
      }
      Type type = graph_.type(variable);
      if (parameter) type.dtype = accumulator_type(type.dtype);
      builder_.set_source(leaf.name, Phase::backward);
      const Expr total =
          builder_.leaf(parameter ? Role::gradient : Role::input_gradient, leaf.name, type);
      graph_.leaves.back().reached_by =
          gradient ? names_of(reach_[index(variable)]) : std::vector{std::string(kNoOutput)};
      if (gradient) store(total, *gradient, Sink::sum);
    }
    if (!unused.empty() && unused.size() == variables.size()) {
      fail(
          "the result depends on no parameter that trains. To run the model forward, use "
          "--inference");
    }
    if (!unused.empty()) {
      builder_.note(concat("'", unused[0], "'",
                           unused.size() > 1 ? concat(" and ", unused.size() - 1, " more") : "",
                           " cannot change the result, and will not train"));
    }
  }

 private:
  Expr keep(Role role, const std::string& name, ValueId value) {
    builder_.set_source(name);
    const Expr leaf = builder_.leaf(role, name, graph_.type(value));
    store(leaf, builder_[value], Sink::assign);
    return leaf;
  }

  /// Small gradients vanish in float16, so the caller's scale cannot wait until they are summed.
  Expr loss_gradient(Expr loss) {
    for (std::size_t i = 0; i < varies_.size(); ++i) {
      if (varies_[i] && graph_.types[i].dtype == DType::f16 && varies_[index(loss.id)])
        return cast(builder_.leaf(Role::seed, "loss_scale", f32({})), loss.dtype());
    }
    return scalar_like(loss, 1.0);
  }

  void pause(const std::vector<Expr>& leaves, const std::vector<ValueId>& values) {
    builder_.set_source("the caller's loss");
    const bool several = leaves.size() > 1;
    const std::vector<Expr> given = builder_.nodes("koila::pause", leaves);
    if (several) mask_.emplace(given.back());
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (several) {
        OutputSet own(values.size());
        own[i] = true;
        include(reach_[index(values[i])], own);
      }
      // An unused output's gradient is zeros, so it needs no mask.
      contribute(values[i], given[i], reach_[index(values[i])]);
    }
  }

  /// None stands for all.
  [[nodiscard]] std::vector<std::string> names_of(const OutputSet& outputs) const {
    std::vector<std::string> names;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i]) names.push_back(handed_names_[i]);
    }
    if (names.size() == outputs.size()) names.clear();
    return names;
  }

  void contribute(ValueId value, Expr gradient, const OutputSet& from) {
    if (!varies_[index(value)]) return;
    Expr part = sum_to(gradient, builder_[value].shape());
    include(reach_[index(value)], from);
    if (mask_ && reach_[index(value)] != from) {
      part =
          weights_[index(value)] ? mask_->apply_before_sums(part, from) : mask_->apply(part, from);
    }
    auto& total = gradients_[index(value)];
    total = total ? *total + part : part;
  }

  Graph& graph_;
  Builder builder_;
  std::vector<Node> forward_;
  std::vector<bool> varies_;
  std::vector<bool> weights_;
  OutputReach& reach_;
  Gradients gradients_;  // by forward value
  std::vector<std::string> handed_names_;
  std::optional<GradientMask> mask_;
};

}  // namespace

Expr sum_to(Expr gradient, const Shape& shape) {
  const int added = gradient.rank() - static_cast<int>(shape.size());
  Dims dims;
  for (int d = 0; d < gradient.rank(); ++d) {
    if (d < added || shape[d - added] == 1) dims.push_back(d);
  }
  // Sizes that only a guard makes equal keep their spelling. A reshape from one to the other would
  // have no factors, and so be a barrier.
  const Expr total = sum(gradient, dims);
  const auto equal = [&](const Size& a, const Size& b) {
    return total.builder->hint(a) == total.builder->hint(b);
  };
  Shape own = total.shape();
  own.erase(own.begin(), own.begin() + std::max(added, 0));
  if (!std::ranges::equal(own, shape, equal)) return reshape(total, shape);
  for (std::size_t d = 0; d < own.size(); ++d) total.builder->require_equal(own[d], shape[d]);
  return reshape(total, own);
}

Graph differentiate(Graph graph, const std::vector<ValueId>& variables) {
  OutputReach reach(graph.types.size());
  if (graph.outputs.size() > 1 && graph.outputs[0].name != kLossOutput) {
    // Only an operator's rule knows which operands it reaches, so all run once on a copy.
    Graph copy = graph;
    Differentiator rehearsal(copy, variables, reach);
    rehearsal.store_results(!variables.empty());
    rehearsal.propagate();
  }
  Differentiator differentiator(graph, variables, reach);
  differentiator.store_results(!variables.empty());
  differentiator.propagate();
  differentiator.store_gradients(variables);
  return graph;
}

}  // namespace koila
