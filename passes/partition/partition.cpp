#include "passes/partition/partition.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "compiler/ir/operator.h"
#include "compiler/ops/collectives.h"
#include "compiler/ops/effects.h"
#include "passes/schedule/dataflow.h"
#include "runtime/plan/output_size.h"
#include "runtime/plan/role.h"

namespace koila {
namespace {

// In the place of a stage.
constexpr int kEverywhere = -1;  // any stage can have the value by itself
constexpr int kUnwritten = -2;   // it will lie where its first writer runs

/// Where the nodes and values of one block are.
class Homes {
 public:
  Homes(const Dataflow& flow, const Assignment& assignment, const std::vector<int>& of_leaves)
      : flow_(flow), assignment_(assignment), homes_(flow.graph().types.size(), kEverywhere) {
    for (std::size_t i = 0; i < of_leaves.size(); ++i)
      of(flow.graph().leaves[i].value) = of_leaves[i];
  }

  int& of(ValueId id) { return homes_[index(flow_.root(id))]; }

  /// Call this for each node in turn. Views and literals are on no stage in particular.
  int place(const Node& node) {
    if (node.op->is_free()) return kEverywhere;
    if (node.op->is(Builtin::empty)) return of(node.results[0]) = kUnwritten;
    int stage = 0;
    for (const ValueId operand : node.operands) stage = std::max(stage, of(operand));
    stage = assignment_.stage_of(node).value_or(stage);
    if (node.op->writes > 0 && of(node.operands[0]) >= 0) stage = of(node.operands[0]);
    for (std::size_t i = 0; i < node.op->writes; ++i) of(node.operands[i]) = stage;
    for (const ValueId result : node.results) of(result) = stage;
    return stage;
  }

 private:
  const Dataflow& flow_;
  const Assignment& assignment_;
  std::vector<int> homes_;
};

/// One stage's graph of a block, under construction.
struct Side {
  explicit Side(const Graph& source) : graph{.hints = source.hints, .guards = source.guards} {}

  Graph graph;
  Builder builder{graph};
  Collectives collectives{builder};
  std::map<ValueId, Expr> values;
  std::vector<std::size_t> taken;  // in a body, the leaves of the source that it has asked for
};

/// A value that a stage needs from another.
using Needs = std::set<std::pair<ValueId, int>>;

class BlockDivider {
 public:
  BlockDivider(const Graph& source, const Assignment& assignment, const std::vector<int>& of_leaves)
      : flow_(source), homes_(flow_, assignment, of_leaves) {
    for (int s = 0; s < assignment.stages; ++s) sides_.emplace_back(source);
  }

  [[nodiscard]] const Dataflow& flow() const { return flow_; }
  Homes& homes() { return homes_; }
  Side& side(int stage) { return sides_[stage]; }

  /// The value on this stage, which makes its own views, literals and room.
  Expr get(int stage, ValueId id) {
    Side& own = side(stage);
    if (const auto found = own.values.find(id); found != own.values.end()) return found->second;
    if (const auto n = flow_.producer(id)) {
      const Node& node = flow_.node(*n);
      if (!node.op->is_free() && !node.op->is(Builtin::empty))
        fail("stage ", stage, " reads ", label(node), " before it has arrived");
      run(stage, node);
      return own.values.at(id);
    }
    const std::vector<Leaf>& leaves = flow_.graph().leaves;
    own.taken.push_back(std::ranges::find(leaves, id, &Leaf::value) - leaves.begin());
    return own.values[id] = own.builder.leaf(Role::input, "", flow_.graph().type(id));
  }

  void run(int stage, const Node& node) {
    Side& own = side(stage);
    const auto results = own.builder.clone_with(node, [&](ValueId id) { return get(stage, id); });
    for (std::size_t i = 0; i < results.size(); ++i)
      own.values.try_emplace(node.results[i], results[i]);
  }

  bool is_elsewhere(ValueId id, int stage) { return homes_.of(id) >= 0 && homes_.of(id) != stage; }

  /// One transfer on every stage, also on those that have no part in it.
  void transfer(const Needs& needs) {
    for (int stage = 0; stage < std::ssize(sides_); ++stage) {
      std::vector<Collectives::Sent> sent;
      std::vector<Collectives::Received> received;
      std::vector<ValueId> arriving;
      for (const auto& [id, to] : needs) {
        if (homes_.of(id) == stage) sent.push_back({get(stage, id), to});
        if (to != stage) continue;
        received.push_back({flow_.graph().type(id), homes_.of(id)});
        arriving.push_back(id);
      }
      side(stage).builder.set_source("between stages");
      const std::vector<Expr> made = side(stage).collectives.transfer(sent, received);
      for (std::size_t i = 0; i < made.size(); ++i) side(stage).values[arriving[i]] = made[i];
    }
  }

 private:
  Dataflow flow_;
  Homes homes_;
  std::deque<Side> sides_;
};

/// Divides a sweep's body into legs, with a transfer between one and the next.
class BodyDivider {
 public:
  explicit BodyDivider(BlockDivider& block) : block_(block), flow_(block.flow()) {}

  /// True if anything passes between stages.
  bool run() {
    for (const Node& node : flow_.graph().nodes) stages_.push_back(block_.homes().place(node));
    const std::vector<int> legs = find_legs();
    const int last = legs.empty() ? 0 : std::ranges::max(legs);
    Needs sent;
    for (int leg = 0; leg <= last; ++leg) {
      std::vector<NodeIndex> nodes;
      Needs needs;
      for (NodeIndex n = 0; n < flow_.size(); ++n) {
        if (stages_[n] < 0 || legs[n] != leg) continue;
        nodes.push_back(n);
        for (const ValueId operand : flow_.node(n).operands) {
          const auto id = carrier(operand);
          if (id && block_.is_elsewhere(*id, stages_[n]) && sent.emplace(*id, stages_[n]).second)
            needs.emplace(*id, stages_[n]);
        }
      }
      if (leg > 0) block_.transfer(needs);
      for (const NodeIndex n : nodes) block_.run(stages_[n], flow_.node(n));
    }
    return last > 0;
  }

 private:
  /// What is sent in each chunk for an operand: the value that it is a view of, or the chunk's
  /// slice of one from outside. None for what all chunks read whole, which is sent before the
  /// sweep.
  [[nodiscard]] std::optional<ValueId> carrier(ValueId id) const {
    if (flow_.producer(flow_.root(id))) return flow_.root(id);
    std::optional<ValueId> slice;
    for (auto n = flow_.producer(id); n; n = flow_.producer(id)) {
      const Signature view(flow_.graph(), flow_.node(*n));
      if (view.node().op->is(Builtin::narrow) &&
          view.get<Size>("start").symbols().contains(start_symbol(0)))
        slice = id;
      id = flow_.node(*n).operands[0];
    }
    return slice;
  }

  /// Stores run as early as they can, and all else in the leg that needs it.
  std::vector<int> find_legs() {
    std::vector<int> legs(flow_.size());
    const auto each_read = [&](NodeIndex n, const auto& visit) {
      for (const ValueId operand : flow_.node(n).operands) {
        const auto id = stages_[n] < 0 ? std::nullopt : carrier(operand);
        if (id) visit(*flow_.producer(*id), block_.is_elsewhere(*id, stages_[n]) ? 1 : 0);
      }
    };
    for (NodeIndex n = 0; n < flow_.size(); ++n) {
      each_read(n, [&](NodeIndex from, int hop) { legs[n] = std::max(legs[n], legs[from] + hop); });
    }
    std::vector<int> needed(flow_.size(), INT32_MAX);
    for (NodeIndex n = flow_.size(); n-- > 0;) {
      if (stages_[n] >= 0 && !flow_.node(n).op->has_effect() && needed[n] != INT32_MAX)
        legs[n] = needed[n];
      each_read(n, [&](NodeIndex from, int hop) {
        needed[from] = std::min(needed[from], legs[n] - hop);
      });
    }
    return legs;
  }

  BlockDivider& block_;
  const Dataflow& flow_;
  std::vector<int> stages_;
};

/// Sends these stages the operands that they lack.
void fetch(BlockDivider& block, const Needs& operands) {
  Needs needs;
  for (const auto& [id, stage] : operands) {
    const ValueId root = block.flow().root(id);
    if (block.is_elsewhere(root, stage) && !block.side(stage).values.contains(root))
      needs.emplace(root, stage);
  }
  if (!needs.empty()) block.transfer(needs);
}

void divide_sweep(BlockDivider& outer, const Node& sweep, const Assignment& assignment,
                  const Partition::BodyPlanner& plan_body) {
  std::vector<int> homes;
  homes.reserve(sweep.operands.size());
  for (const ValueId operand : sweep.operands) homes.push_back(outer.homes().of(operand));
  BlockDivider body(*sweep.body, assignment, homes);
  const bool pipelined = BodyDivider(body).run();
  for (std::size_t i = 0; i < homes.size(); ++i) {
    if (homes[i] == kUnwritten)
      outer.homes().of(sweep.operands[i]) = body.homes().of(sweep.body->leaves[i].value);
  }

  Needs operands;
  for (int stage = 0; stage < assignment.stages; ++stage) {
    for (const std::size_t i : body.side(stage).taken) operands.emplace(sweep.operands[i], stage);
  }
  fetch(outer, operands);
  for (int stage = 0; stage < assignment.stages; ++stage) {
    Graph& graph = body.side(stage).graph;
    if (graph.nodes.empty()) continue;
    Node own = sweep;
    own.attributes["pipelined"] = pipelined;
    own.body = std::make_shared<const Graph>(plan_body ? plan_body(std::move(graph)) : graph);
    own.operands.clear();
    for (const std::size_t i : body.side(stage).taken) own.operands.push_back(sweep.operands[i]);
    outer.run(stage, own);
  }
}

/// Every stage returns the loss, so that all can tell when it stops being finite.
void spread_loss(BlockDivider& block, const Leaf& loss, int stages) {
  std::map<int, Expr> leaves;
  Needs needs;
  for (int stage = 0; stage < stages; ++stage) {
    if (!block.is_elsewhere(loss.value, stage)) continue;
    leaves[stage] = block.get(stage, loss.value);
    needs.emplace(loss.value, stage);
  }
  block.transfer(needs);
  for (const auto& [stage, leaf] : leaves) store(leaf, block.get(stage, loss.value), Sink::assign);
}

}  // namespace

Partition::Partition(const Graph& step, Assignment assignment)
    : assignment_(std::move(assignment)), holders_(step.leaves.size()) {
  for (const Leaf& leaf : step.leaves) {
    const bool of_weight = leaf.role == Role::parameter || leaf.role == Role::state ||
                           leaf.role == Role::gradient || leaf.role == Role::update;
    const auto home = assignment_.weights.find(leaf.name);
    const int otherwise = is_result(leaf.role) ? kUnwritten : kEverywhere;
    homes_.push_back(of_weight && home != assignment_.weights.end() ? home->second : otherwise);
  }
  const Dataflow flow(step);
  Homes homes(flow, assignment_, homes_);
  std::map<ValueId, std::set<int>> readers;
  for (const Node& node : step.nodes) {
    if (node.op->is(Builtin::pause)) {
      fail("--stages needs the loss in the plan. Give --loss or --loss-model, or use --inference");
    }
    const int stage = homes.place(node);
    if (stage < 0) continue;
    for (const ValueId operand : node.operands) readers[flow.root(operand)].insert(stage);
  }
  for (std::size_t i = 0; i < homes_.size(); ++i) {
    const Leaf& leaf = step.leaves[i];
    // An output's size goes to the stage that trims that output.
    const auto sized = std::ranges::find_if(step.leaves, [&](const Leaf& output) {
      return output.role == Role::output && is_size_output(leaf.name, output.name);
    });
    const ValueId leader = sized == step.leaves.end() ? leaf.value : sized->value;
    if (homes_[i] == kUnwritten) homes_[i] = std::max(homes.of(leader), 0);
    holders_[i] = homes_[i] >= 0 ? std::set{homes_[i]} : readers[leaf.value];
    if (leaf.role != Role::input && leaf.role != Role::seed && leaf.role != Role::loss) continue;
    for (int stage = 0; stage < assignment_.stages; ++stage) holders_[i].insert(stage);
  }
}

std::vector<Graph> Partition::divide(const Graph& scheduled, const BodyPlanner& plan_body) const {
  BlockDivider block(scheduled, assignment_, homes_);
  for (std::size_t i = 0; i < holders_.size(); ++i) {
    for (const int stage : holders_[i]) {
      const Leaf& leaf = scheduled.leaves[i];
      block.side(stage).values[leaf.value] =
          block.side(stage).builder.leaf(leaf, scheduled.type(leaf.value));
    }
  }
  for (const Node& node : scheduled.nodes) {
    if (node.body) {
      divide_sweep(block, node, assignment_, plan_body);
    } else if (const int stage = block.homes().place(node); stage >= 0) {
      Needs operands;
      for (const ValueId operand : node.operands) operands.emplace(operand, stage);
      fetch(block, operands);
      block.run(stage, node);
    }
  }
  const auto loss = std::ranges::find(scheduled.leaves, Role::loss, &Leaf::role);
  if (loss != scheduled.leaves.end()) spread_loss(block, *loss, assignment_.stages);

  std::vector<Graph> graphs;
  for (int stage = 0; stage < assignment_.stages; ++stage) {
    Side& side = block.side(stage);
    if (!side.taken.empty())
      fail("stage ", stage, " reads '", scheduled.leaves[side.taken[0]].name, "', which it lacks");
    graphs.push_back(std::move(side.graph));
  }
  return graphs;
}

}  // namespace koila
