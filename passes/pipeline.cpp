#include "passes/pipeline.h"

#include <algorithm>

#include "compiler/ir/verify.h"
#include "compiler/ops/custom_gradient.h"
#include "passes/partition/assignment.h"
#include "passes/partition/spmd_partition.h"
#include "passes/partition/stage_plans.h"
#include "passes/schedule/program.h"
#include "passes/transform/borders.h"
#include "passes/transform/differentiate.h"
#include "passes/transform/fuse_attention.h"
#include "passes/transform/pattern_fusion.h"
#include "passes/transform/pin.h"
#include "passes/transform/precision.h"
#include "passes/transform/pullbacks.h"
#include "passes/transform/rewriter.h"
#include "passes/transform/shears.h"
#include "passes/transform/simplify.h"
#include "passes/transform/skip_rows.h"
#include "passes/transform/split_accumulation.h"
#include "passes/transform/split_parts.h"
#include "passes/transform/squares.h"
#include "runtime/cost/placement.h"
#include "runtime/cost/simulate.h"
#include "runtime/plan/verify_plan.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

struct Pass {
  std::string name;
  Graph (*run)(Graph, const PlanOptions&, bool is_eval);
};

template <Graph (*rewrite)(Graph)>
Graph optional_pass(Graph graph, const PlanOptions& options, bool /*is_eval*/) {
  return options.rewrite ? rewrite(std::move(graph)) : remove_dead(std::move(graph));
}

const std::vector<Pass>& passes() {
  static const std::vector<Pass> list{
      {"import", [](Graph graph, const PlanOptions&, bool) { return graph; }},
      {"objective", [](Graph graph, const PlanOptions& options,
                       bool) { return choose_outputs(std::move(graph), options.objective); }},
      {"simplify", optional_pass<simplify>},
      {"recover", optional_pass<pattern_fusion>},
      {"shears", optional_pass<expose_shears>},
      {"borders",
       [](Graph graph, const PlanOptions&, bool) { return expose_borders(std::move(graph)); }},
      {"precision",
       [](Graph graph, const PlanOptions& options, bool) {
         if (const auto narrow = options.mixed_precision)
           graph = mix_precision(std::move(graph), *narrow);
         return graph;
       }},
      {"attention", optional_pass<fuse_attention>},
      {"differentiate",
       [](Graph graph, const PlanOptions& options, bool is_eval) {
         const auto variables =
             is_eval ? std::vector<ValueId>{} : choose_variables(graph, options.objective);
         graph =
             store_as_gradients(expand_pullbacks(std::move(graph)), options.objective.gradients);
         return remove_dead(drop_custom_gradients(differentiate(std::move(graph), variables)));
       }},
      {"simplify-step", optional_pass<simplify>},
      {"distribute", [](Graph graph, const PlanOptions& options,
                        bool) { return split_accumulation(std::move(graph), options.ranks > 0); }},
      {"skip",
       [](Graph graph, const PlanOptions& options, bool) {
         // A pipeline's first stage has no labels.
         if (options.rewrite && options.stages == 1) graph = skip_rows(std::move(graph));
         return graph;
       }},
      {"pin", [](Graph graph, const PlanOptions&, bool) { return pin(std::move(graph)); }},
      {"squares", optional_pass<untangle_squares>},
      {"share",
       [](Graph graph, const PlanOptions& options, bool) {
         if (options.ranks > 0) graph = spmd_partition(graph, options.ranks);
         return graph;
       }},
  };
  return list;
}

/// `parts` gets what must run before the graph that this returns, after the same passes.
Graph run_passes(Graph graph, const PlanOptions& options, bool is_eval,
                 std::vector<GraphPart>& parts) {
  if (graph.control && (options.ranks > 0 || options.stages > 1))
    fail("--ranks and --stages need a model whose sizes and branches do not depend on the data");
  if (is_eval) graph.updates.clear();
  if (options.stages > 1) graph = number_sources(std::move(graph));
  for (const Pass& pass : passes()) {
    graph = pass.run(std::move(graph), options, is_eval);
    verify(graph);
    if (options.observe && !is_eval) options.observe(pass.name, graph);
    if (pass.name == "objective")
      parts = split_parts(graph, !is_eval && !options.objective.inference);
  }
  PlanOptions forward = options;
  forward.objective = {.inference = true};
  for (GraphPart& part : parts) {
    std::vector<GraphPart> none;
    part.graph = run_passes(std::move(part.graph), forward, true, none);
  }
  return graph;
}

/// Adds a graph's weights. Two imports may give one name to different constants.
void collect_weights(Graph& graph, std::vector<Weight>& weights) {
  std::map<std::string, std::size_t> known;
  for (std::size_t i = 0; i < weights.size(); ++i) known[weights[i].name] = i;
  for (Leaf& leaf : graph.leaves) {
    if (!is_weight(leaf.role)) continue;
    const auto differs = [&](const Weight& other) {
      return other.type != graph.type(leaf.value) ||
             (leaf.role == Role::constant &&
              !std::ranges::equal(other.data.bytes, leaf.data.bytes));
    };
    while (known.contains(leaf.name) && differs(weights[known[leaf.name]])) leaf.name += "'";
    if (known.try_emplace(leaf.name, weights.size()).second) {
      weights.push_back({leaf.name, graph.type(leaf.value), leaf.data});
    }
  }
}

/// The same for a graph with parts. Each gets the weights of all, which stay while it runs.
void collect_weights(Graph& graph, std::vector<GraphPart>& parts, std::vector<Weight>& weights) {
  std::vector<Graph*> graphs{&graph};
  for (GraphPart& part : parts) graphs.push_back(&part.graph);
  std::map<std::string, std::pair<Leaf, Type>> all;
  for (Graph* each : graphs) {
    collect_weights(*each, weights);
    for (const Leaf& leaf : each->leaves) {
      if (is_weight(leaf.role)) all.try_emplace(leaf.name, leaf, each->type(leaf.value));
    }
  }
  for (Graph* each : graphs) {
    auto missing = all;
    for (const Leaf& leaf : each->leaves) {
      if (is_weight(leaf.role)) missing.erase(leaf.name);
    }
    for (const auto& [name, weight] : missing) Builder(*each).leaf(weight.first, weight.second);
  }
}

/// Plans a graph and its parts. A refusal names the budget that all of them fit.
Program make_program(const Graph& step, const std::vector<GraphPart>& parts, const Plan& plan,
                     const Machine& machine, const PlanOptions& options, bool is_eval) {
  std::optional<BudgetError> refusal;
  const auto make = [&](const Graph& graph, bool is_beside_main) {
    try {
      return options.unchunked
                 ? unchunked_program(graph, machine)
                 : plan_program(graph, plan, machine, is_beside_main, options.place != nullptr);
    } catch (const BudgetError& error) {
      if (!refusal || error.required_bytes() > refusal->required_bytes()) refusal = error;
      return Program();
    }
  };
  Program program = make(step, is_eval);
  for (const GraphPart& part : parts)
    program.parts.push_back({make(part.graph, true), part.next, part.otherwise});
  if (refusal) throw BudgetError(*refusal);
  return program;
}

}  // namespace

const std::vector<std::string>& pass_names() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> all;
    for (const Pass& pass : passes()) all.push_back(pass.name);
    return all;
  }();
  return names;
}

Graph make_step(Graph model, const PlanOptions& options) {
  std::vector<GraphPart> parts;
  return run_passes(std::move(model), options, false, parts);
}

Compiled make_plan(Graph model, const PlanOptions& options, std::optional<Graph> eval) {
  std::vector<GraphPart> parts;
  std::vector<GraphPart> eval_parts;
  Graph step = run_passes(std::move(model), options, false, parts);
  const Machine machine = this_machine(options.device != "cpu");
  Compiled compiled{
      {.model = options.model,
       .device = options.device,
       .budget = options.budget.empty() ? std::to_string(options.budget_bytes) : options.budget,
       .budget_bytes = options.budget_bytes,
       .optimizer = options.optimizer,
       .hints = step.hints,
       .max_chunk = options.max_chunk,
       .pinned_chunk = options.pinned_chunk,
       .notes = step.notes,
       .spill = options.spill,
       .objective = options.objective_flags}};
  Plan& plan = compiled.plan;
  collect_weights(step, parts, compiled.weights);
  if (eval) {
    eval = run_passes(std::move(*eval), options, true, eval_parts);
    collect_weights(*eval, eval_parts, compiled.weights);
    plan.hints.merge(std::map(eval->hints));
  }
  if (options.stages > 1) return plan_stages(compiled, step, eval, options.stages, machine);

  plan.main = unchunked_program(step, machine);
  plan.unchunked_peak_bytes = leanest({plan, plan.main, hints_of(plan), machine}).peak_bytes;
  for (const GraphPart& part : parts) {
    const Choice whole =
        leanest({plan, unchunked_program(part.graph, machine), hints_of(plan), machine});
    plan.unchunked_peak_bytes = std::max(plan.unchunked_peak_bytes, whole.peak_bytes);
  }
  if (options.stream) allow_streaming(plan);
  if (options.place) {
    options.place(plan.main);
  } else {
    place_weights(plan, machine, 0);
  }
  plan.main = make_program(step, parts, plan, machine, options, false);
  if (!parts.empty()) place_weights(plan, machine, plan.budget_bytes);

  if (eval) {
    try {
      plan.eval = make_program(*eval, eval_parts, plan, machine, options, true);
    } catch (const BudgetError& error) {
      plan.notes.push_back(
          concat("eval mode is left out, since it needs ", error.required_bytes(), " bytes"));
    }
  }
  verify(plan);
  return compiled;
}

}  // namespace koila
