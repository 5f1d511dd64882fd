#include "passes/partition/stage_plans.h"

#include <algorithm>
#include <set>
#include <utility>

#include "compiler/ir/builder.h"
#include "passes/lower/lower.h"
#include "passes/partition/partition.h"
#include "passes/schedule/schedule.h"
#include "runtime/cost/simulate.h"
#include "runtime/plan/plan_file.h"
#include "runtime/plan/ranks.h"
#include "runtime/plan/role.h"
#include "runtime/plan/verify_plan.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/digest.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// A schedule must take this part off the floor to be kept.
constexpr std::int64_t kFloorPrecision = 32;
constexpr std::int64_t kInnerChunk = 64;

/// The programs of all stages, with a ladder of schedules that does not depend on the budget.
class StagePrograms {
 public:
  /// `mains` are the stages' plans, whose optimiser state an eval program leaves room for.
  StagePrograms(const Graph& graph, const Assignment& assignment, const Plan& settings,
                const Machine& machine, const std::vector<Plan>* mains = nullptr)
      : graph_(graph),
        partition_(graph, assignment),
        plans_(mains != nullptr ? *mains : std::vector(assignment.stages, settings)),
        machine_(machine),
        is_eval_(mains != nullptr),
        base_{.cost_model = cost_model_of(machine),
              .chunk = settings.pinned_chunk ? settings.max_chunk.value_or(1) : 1} {
    const Strategy whole{.cost_model = base_.cost_model, .split_batch = false};
    const std::vector<Graph> unchunked = partition_.divide(schedule(graph, whole).graph);
    for (std::size_t s = 0; s < plans_.size(); ++s) {
      program(s) = {interface_of(unchunked[s]), graph.guards, {lower(unchunked[s])}};
      if (!is_eval_) plans_[s].unchunked_peak_bytes = leanest(setting(s)).peak_bytes;
      program(s).schedules.clear();
    }
    add_schedules();
  }

  /// The least budget that is enough for every stage.
  [[nodiscard]] std::int64_t floor() const { return floor_; }
  std::vector<Plan> take() { return std::move(plans_); }

  [[noreturn]] void refuse(std::int64_t budget) {
    for (std::size_t s = 0; s < plans_.size(); ++s) {
      program(s).schedules = {program(s).schedules.back()};
      const Choice least = leanest(setting(s));
      if (least.peak_bytes < floor_) continue;
      throw BudgetError(concat(format_bytes(budget), " is too little for ", plans_[s].model, " in ",
                               plans_.size(), " stages: the least that works is ",
                               format_bytes(floor_), " (", floor_, " bytes) for each. Stage ", s,
                               " needs most:\n", describe_peak(setting(s), least), "Try --budget ",
                               budget_flag_for(floor_), ", or more stages."),
                        floor_);
    }
    fail("no stage sets the floor");
  }

 private:
  Program& program(std::size_t s) {
    Plan& plan = plans_[s];
    return !is_eval_ ? plan.main : (plan.eval ? *plan.eval : plan.eval.emplace());
  }
  Setting setting(std::size_t s) { return {plans_[s], program(s), hints_of(plans_[s]), machine_}; }

  /// First what crosses barriers is recomputed, and then each stage plans its bodies in turn.
  void add_schedules() {
    std::int64_t results = 0;
    std::int64_t all = 0;
    for (const Leaf& leaf : graph_.leaves) {
      const std::int64_t bytes = bytes_of(graph_.type(leaf.value)).evaluate(hints_of(graph_));
      results += is_result(leaf.role) ? bytes : 0;
      all += bytes;
    }
    const std::int64_t negligible = all / std::ssize(plans_) / kFloorPrecision;
    const auto within = [&](std::int64_t room) {
      Strategy strategy = base_;
      strategy.room = room;
      return schedule(graph_, strategy);
    };
    const Scheduled everything = within(INT64_MAX);
    const Scheduled least = within(results + negligible);
    add(everything.graph);
    if (const std::int64_t gap = everything.peak - least.peak; gap > negligible) {
      add(within(least.peak + (gap / 2)).graph);
      add(within(least.peak + (gap / 5)).graph);
      add(least.graph);
    }
    for (const bool to_floor : {false, true}) {
      add(least.graph, [&](Graph body) {
        Strategy strategy = base_;
        const std::int64_t peak = schedule_body(body, strategy).peak;
        if (peak <= negligible) return body;
        strategy.room = to_floor ? negligible : std::max(peak / 3, negligible);
        strategy.inner_chunk = to_floor ? 1 : kInnerChunk;
        return schedule_body(body, strategy).graph;
      });
    }
  }

  void add(const Graph& scheduled, const Partition::BodyPlanner& plan_body = {}) {
    const std::vector<Graph> graphs = partition_.divide(scheduled, plan_body);
    std::vector<std::vector<Schedule>> earlier;
    std::int64_t least = 0;
    for (std::size_t s = 0; s < plans_.size(); ++s) {
      earlier.push_back(std::exchange(program(s).schedules, {lower(graphs[s])}));
      least = std::max(least, leanest(setting(s)).peak_bytes);
    }
    const bool helps = least < floor_ - (floor_ / kFloorPrecision);
    if (helps) floor_ = least;
    for (std::size_t s = 0; s < plans_.size(); ++s) {
      if (helps) earlier[s].push_back(std::move(program(s).schedules[0]));
      program(s).schedules = std::move(earlier[s]);
    }
  }

  const Graph& graph_;
  Partition partition_;
  std::vector<Plan> plans_;
  Machine machine_;
  bool is_eval_;
  Strategy base_;
  std::int64_t floor_ = INT64_MAX;
};

/// Every stage then counts the steps, as the ranks expect of each other.
Graph with_seed(Graph step) {
  const auto has = [&](Role role) {
    return std::ranges::count(step.leaves, role, &Leaf::role) > 0;
  };
  if (!has(Role::seed) && (has(Role::gradient) || has(Role::input_gradient) || has(Role::update)))
    Builder(step).leaf(Role::seed, "seed", {DType::i64, {2}});
  return step;
}

std::vector<Weight> weights_of(const Plan& plan, const std::vector<Weight>& all) {
  std::set<std::string_view> names;
  for (const Program* program : {&plan.main, plan.eval ? &*plan.eval : &plan.main}) {
    for (const Buffer& buffer : program->buffers) {
      if (is_weight(buffer.role)) names.insert(buffer.name);
    }
  }
  std::vector<Weight> own;
  std::ranges::copy_if(all, std::back_inserter(own),
                       [&](const Weight& weight) { return names.contains(weight.name); });
  return own;
}

}  // namespace

Compiled plan_stages(const Compiled& whole, const Graph& step, const std::optional<Graph>& eval,
                     int stages, const Machine& machine) {
  const Plan& settings = whole.plan;
  const std::int64_t budget = settings.budget_bytes;
  const Graph main = with_seed(step);
  // The cut for memory does not depend on the budget, so the floor that is named always compiles.
  Assignment assignment = assign(main, stages, settings.optimizer, machine, budget);
  std::optional<StagePrograms> programs(std::in_place, main, assignment, settings, machine);
  if (programs->floor() > budget) {
    Assignment lean = assign(main, stages, settings.optimizer, machine, std::nullopt);
    if (lean != assignment) programs.emplace(main, assignment = std::move(lean), settings, machine);
    if (programs->floor() > budget) programs->refuse(budget);
  }
  std::vector<Plan> plans = programs->take();
  if (eval) {
    StagePrograms forward(*eval, assign_like(*eval, assignment), settings, machine, &plans);
    if (forward.floor() <= budget) {
      plans = forward.take();
    } else {
      plans[0].notes.push_back(
          concat("eval mode is left out, since it needs ", forward.floor(), " bytes"));
    }
  }

  std::string digests;
  for (const Plan& plan : plans) digests += concat(digest(to_json({plan, ""})));
  for (const Weight& weight : whole.weights) {
    const auto bytes = weight.data.bytes.subspan(weight.data.bytes.size() / 2);
    const std::size_t sample = std::min<std::size_t>(bytes.size(), 4096);
    digests += concat(digest({reinterpret_cast<const char*>(bytes.data()), sample}));
  }
  Compiled first;
  for (int stage = 0; stage < stages; ++stage) {
    Compiled& own = stage == 0 ? first : first.later_stages.emplace_back();
    own.plan = std::move(plans[stage]);
    // Half of its bits, so that a reader of JSON in doubles keeps them.
    set_stage(own.plan, {stage, stages, digest(digests) & UINT32_MAX});
    verify(own.plan);
    own.weights = weights_of(own.plan, whole.weights);
  }
  return first;
}

}  // namespace koila
