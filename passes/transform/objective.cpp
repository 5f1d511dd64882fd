#include "passes/transform/objective.h"

#include <fnmatch.h>

#include <algorithm>

#include "compiler/ir/operator.h"
#include "compiler/ops/layers.h"
#include "runtime/plan/output_size.h"

namespace koila {
namespace {

constexpr std::int64_t kIgnoredLabel = -100;  // PyTorch's default

template <class Items, class Wanted>
std::string names_of(const Items& items, const Wanted& wanted) {
  constexpr int kListed = 12;
  std::string text;
  int count = 0;
  for (const auto& item : items) {
    if (wanted(item) && ++count <= kListed) text += (count > 1 ? ", '" : "'") + item.name + "'";
  }
  if (count > kListed) text += concat(" and ", count - kListed, " more");
  return count > 0 ? text : "none";
}

ValueId output_named(const Graph& graph, const std::string& name, std::string_view flag) {
  const auto found = std::ranges::find(graph.outputs, name, &Named::name);
  if (found != graph.outputs.end()) return found->value;
  fail(flag, ": the model has no output '", name, "'. It has ",
       names_of(graph.outputs, [](const Named&) { return true; }));
}

bool is_scalar(const Type& type) { return is_floating(type.dtype) && product(type.shape) == 1; }

Expr append_loss(Builder& builder, const Objective& objective, Loss loss) {
  const Graph& graph = builder.graph();
  const auto floating = [&](const Named& output) {
    return is_floating(graph.type(output.value).dtype);
  };
  const auto scored = std::ranges::find_if(graph.outputs, floating);
  if (scored == graph.outputs.end()) fail("--loss needs a floating-point output");
  if (std::ranges::count_if(graph.outputs, floating) > 1) {
    builder.note(concat("--loss scores the first output, '", scored->name, "'"));
  }
  if (std::ranges::count(graph.leaves, "target", &Leaf::name) > 0) {
    fail("--loss adds the input 'target', and the model already has that name");
  }
  const Expr y = builder[scored->value];
  builder.set_source("loss");
  const auto target = [&](const Type& type) {
    if (objective.target && objective.target->shape.size() != type.shape.size()) {
      fail("--loss needs a target like ", type, ", and the example's is ", *objective.target);
    }
    const Expr leaf = builder.leaf(Role::input, "target", type);
    if (leaf.rank() > 0) builder.graph().leaves.back().batch_axis = 0;
    return leaf;
  };

  if (loss == Loss::cross_entropy) {
    if (y.rank() < 2) fail("--loss cross-entropy needs scores [N, C, ...], not ", y.type());
    // Classes come second, as in PyTorch, unless the example's labels say that they come last.
    Shape labels = y.shape();
    const bool last = objective.target && y.rank() > 2 && objective.target->shape.size() > 1 &&
                      objective.target->shape[1] != builder.hint(labels[2]);
    labels.erase(last ? labels.end() - 1 : labels.begin() + 1);
    Dims dims = all_dims(y);
    if (last) std::rotate(dims.begin() + 1, dims.end() - 1, dims.end());
    if (y.rank() > 2) {
      builder.note(concat("--loss cross-entropy takes dimension ", dims[1], " of ", y.type(),
                          " as the classes"));
    }
    return cross_entropy(permute(y, dims), target(i64(labels)), {.ignore_index = kIgnoredLabel});
  }

  const DType wide = accumulator_type(y.dtype());
  const Expr x = cast(y, wide);
  const Expr truth = cast(target(y.type()), wide);
  Expr each = x - truth;
  if (loss == Loss::mse) each = each * each;
  if (loss == Loss::l1) each = pointwise("abs", {each});
  if (loss == Loss::bce) {
    // max(x, 0) gives half its gradient at 0, where |x| gives none: together, sigmoid(0).
    each = pointwise("maximum", {x, scalar_like(x, 0.0)}) - x * truth +
           pointwise("log1p", {exp(-pointwise("abs", {x}))});
  }
  return mean(each, all_dims(each));
}

Expr weighted_sum(Builder& builder, const std::vector<LossTerm>& terms) {
  builder.set_source("loss");
  std::optional<Expr> total;
  for (const auto& [name, weight] : terms) {
    const Expr term = builder[output_named(builder.graph(), name, "--loss-output")];
    if (!is_scalar(term.type()))
      fail("--loss-output: '", name, "' is ", term.type(), ", not a floating scalar");
    const Expr part =
        cast(reshape(term, {}), total ? total->dtype() : accumulator_type(term.dtype())) * weight;
    total = total ? *total + part : part;
  }
  return total.value_or(Expr{});
}

std::optional<Expr> find_loss(Builder& builder, const Objective& objective) {
  if (objective.loss && !objective.loss_outputs.empty())
    fail("--loss and --loss-output exclude each other");
  if (objective.loss) return append_loss(builder, objective, *objective.loss);
  if (!objective.loss_outputs.empty()) return weighted_sum(builder, objective.loss_outputs);
  if (objective.inference || !objective.guess_loss) return std::nullopt;

  const Graph& graph = builder.graph();
  // [1, 1] from a model with a fixed batch of one is a prediction.
  const auto scalar = [&](const Named& output) {
    const Type& type = graph.type(output.value);
    return is_scalar(type) && (type.shape.size() <= 1 || output.name == "loss");
  };
  for (const Named& output : graph.outputs) {
    if (scalar(output) && (graph.outputs.size() == 1 || output.name == "loss"))
      return builder[output.value];
  }
  if (std::ranges::none_of(graph.outputs, scalar)) return std::nullopt;
  fail("no output is named 'loss', and these scalars could be it: ",
       names_of(graph.outputs, scalar), ". Choose with --loss-output NAME[=WEIGHT]");
}

bool matches(const std::string& glob, const Leaf& leaf) {
  const auto one = [&](const std::string& name) {
    return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
  };
  return leaf.role == Role::parameter && (one(leaf.name) || std::ranges::any_of(leaf.aliases, one));
}

void require_matches(const Graph& graph, const std::vector<std::string>& globs,
                     std::string_view flag) {
  for (const std::string& glob : globs) {
    if (std::ranges::any_of(graph.leaves, [&](const Leaf& leaf) { return matches(glob, leaf); }))
      continue;
    fail(flag, " '", glob, "' matches no parameter. The model has ",
         names_of(graph.leaves, [](const Leaf& leaf) { return leaf.role == Role::parameter; }));
  }
}

}  // namespace

Graph choose_outputs(Graph graph, const Objective& objective) {
  if (graph.outputs.empty()) fail("the model has no output");
  Builder builder(graph);
  const std::optional<Expr> loss = find_loss(builder, objective);
  std::vector<Named> chosen;
  if (loss) chosen.push_back({std::string(kLossOutput), reshape(*loss, {}).id});
  for (const std::string& name : objective.outputs) {
    if (std::ranges::count(chosen, name, &Named::name) > 0) continue;
    chosen.push_back({name, output_named(graph, name, "--output")});
    for (const Named& other : graph.outputs) {
      if (is_size_output(other.name, name)) chosen.push_back(other);
    }
  }
  if (!chosen.empty()) graph.outputs = std::move(chosen);
  if (objective.inference) graph.updates.clear();
  return graph;
}

std::vector<ValueId> choose_variables(const Graph& graph, const Objective& objective) {
  require_matches(graph, objective.freeze, "--freeze");
  require_matches(graph, objective.train, "--train");
  if (objective.inference) {
    if (!objective.grad_inputs.empty()) fail("--grad-input and --inference exclude each other");
    return {};
  }
  const auto differentiable = [&](const Leaf& leaf) {
    return leaf.role == Role::input && is_floating(graph.type(leaf.value).dtype);
  };
  for (const std::string& name : objective.grad_inputs) {
    const auto named = [&](const Leaf& leaf) { return differentiable(leaf) && leaf.name == name; };
    if (std::ranges::any_of(graph.leaves, named)) continue;
    fail("--grad-input: the model has no floating-point input '", name, "'. It has ",
         names_of(graph.leaves, differentiable));
  }

  std::vector<ValueId> variables;
  for (const Leaf& leaf : graph.leaves) {
    const auto named = [&](const std::string& glob) { return matches(glob, leaf); };
    const bool chosen =
        objective.train.empty() ? !leaf.frozen : std::ranges::any_of(objective.train, named);
    const bool trains = leaf.role == Role::parameter && is_floating(graph.type(leaf.value).dtype) &&
                        chosen && std::ranges::none_of(objective.freeze, named);
    if (trains ||
        (differentiable(leaf) && std::ranges::count(objective.grad_inputs, leaf.name) > 0)) {
      variables.push_back(leaf.value);
    }
  }
  return variables;
}

}  // namespace koila
