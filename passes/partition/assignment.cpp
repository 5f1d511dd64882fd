#include "passes/partition/assignment.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "compiler/ir/operator.h"
#include "passes/schedule/propagate.h"
#include "runtime/cost/cost_model.h"

namespace koila {
namespace {

/// Between processes on CPUs, and between GPUs.
constexpr double kHostLinkBytesPerSecond = 1e9;
constexpr double kGpuLinkBytesPerSecond = 25e9;

bool is_backward(const Node& node) { return node.phase == Phase::backward; }

bool has_one_home(Role role) { return role == Role::parameter || role == Role::state; }

struct Unit {
  std::string name;
  bool forward = false;               // it has a node in the forward pass
  std::vector<const Leaf*> weights;   // that it reads, constants too
  std::optional<std::size_t> fed_by;  // the earlier unit that makes its largest operand
};

/// A graph's units, in the order in which they first appear.
class Units {
 public:
  explicit Units(const Dataflow& flow) : flow_(flow) {
    for (const Leaf& leaf : flow.graph().leaves) {
      if (is_weight(leaf.role)) weights_[leaf.value] = &leaf;
    }
    for (const Node& node : flow.graph().nodes) add(node);
  }

  std::vector<Unit> all;
  std::vector<std::size_t> of_node;

  /// The unit that computes a value, or the one that it is a view of.
  [[nodiscard]] std::optional<std::size_t> maker(ValueId id) const {
    const auto n = flow_.producer(flow_.root(id));
    return n && !flow_.node(*n).op->is_free() ? std::optional(of_node[*n]) : std::nullopt;
  }

 private:
  void add(const Node& node) {
    const auto [place, added] = numbers_.try_emplace(node.source, all.size());
    if (added) all.push_back({node.source, !is_backward(node)});
    const std::size_t u = of_node.emplace_back(place->second);
    Unit& unit = all[u];
    if (unit.forward && is_backward(node)) return;
    for (const ValueId operand : node.operands) {
      const auto weight = weights_.find(flow_.root(operand));
      if (weight != weights_.end() && !node.op->is_free()) unit.weights.push_back(weight->second);
      const auto from = maker(operand);
      if (!from || *from >= u) continue;
      if (const std::pair own{flow_.bytes(flow_.root(operand)), *from}; own >= largest_[u]) {
        largest_[u] = own;
        unit.fed_by = from;
      }
    }
  }

  const Dataflow& flow_;
  std::map<ValueId, const Leaf*> weights_;
  std::map<std::string_view, std::size_t> numbers_;
  std::map<std::size_t, std::pair<std::int64_t, std::size_t>> largest_;
};

/// What a run of units takes.
struct Load {
  double standing = 0;  // bytes of weights, gradients and the optimiser's state
  double sample = 0;    // bytes that one sample keeps from forward to backward
  double seconds = 0;

  Load operator+(const Load& other) const {
    return {standing + other.standing, sample + other.sample, seconds + other.seconds};
  }
};

class Cutter {
 public:
  Cutter(const Graph& step, Optimizer optimizer, const Machine& machine)
      : flow_(step),
        units_(flow_),
        loads_(units_.all.size()),
        crossing_(units_.all.size() + 1),
        link_(machine.cuda ? kGpuLinkBytesPerSecond : kHostLinkBytesPerSecond) {
    for (const Seed& seed : batch_seeds(step))
      samples_ = std::max(samples_, static_cast<double>(flow_.hint(seed.cut.part.extent)));
    anchor_units(optimizer);
    weigh_nodes(cost_model_of(machine));
    find_cuts();
  }

  [[nodiscard]] Assignment run(int stages, std::optional<std::int64_t> budget) const {
    if (std::ssize(cuts_) <= stages) {
      fail("--stages ", stages, " is too many: the model's weights are read by only ",
           cuts_.size() - 1, cuts_.size() == 2 ? " layer" : " layers");
    }
    std::vector<std::size_t> starts = balance(stages, budget);
    if (starts.empty()) starts = balance(stages, std::nullopt);
    const auto stage_at = [&](std::size_t anchor) {
      return static_cast<int>(std::ranges::upper_bound(starts, anchor) - starts.begin()) - 1;
    };
    Assignment assignment{stages};
    for (std::size_t u = 0; u < anchors_.size(); ++u)
      assignment.units[units_.all[u].name] = stage_at(anchors_[u]);
    for (const Leaf& leaf : flow_.graph().leaves) {
      const auto read = first_readers_.find(&leaf);
      if (has_one_home(leaf.role))
        assignment.weights[leaf.name] = read == first_readers_.end() ? 0 : stage_at(read->second);
    }
    return assignment;
  }

 private:
  /// A unit's anchor is the one whose place in the order decides its stage.
  void anchor_units(Optimizer optimizer) {
    std::map<std::string_view, double> gradients;
    for (const Leaf& leaf : flow_.graph().leaves) {
      if (leaf.role == Role::gradient) gradients[leaf.name] = bytes(leaf.value);
    }
    const int moments =
        optimizer == Optimizer::adam ? 2 : (optimizer == Optimizer::momentum ? 1 : 0);
    for (const Unit& unit : units_.all) {
      std::size_t anchor = anchors_.size();
      bool reads_own = false;
      for (const Leaf* weight : unit.weights) {
        if (!has_one_home(weight->role)) continue;
        reads_own = true;
        if (const auto read = first_readers_.find(weight); read != first_readers_.end())
          anchor = std::min(anchor, read->second);
      }
      if (!reads_own && unit.fed_by && (!unit.forward || anchors_[*unit.fed_by] != *unit.fed_by))
        anchor = anchors_[*unit.fed_by];
      anchors_.push_back(anchor);
      for (const Leaf* weight : unit.weights) {
        if (!first_readers_.try_emplace(weight, anchor).second) continue;
        const double own = bytes(weight->value);
        const double gradient = gradients[weight->name];
        loads_[anchor].standing += own + (gradient > 0 ? gradient + (own * moments) : 0);
        if (has_one_home(weight->role)) layers_.insert(anchor);
      }
    }
  }

  void weigh_nodes(const CostModel& cost_model) {
    std::map<ValueId, std::pair<std::size_t, std::size_t>> reach;  // the first and last anchor
    std::set<ValueId> kept;
    for (NodeIndex n = 0; n < flow_.size(); ++n) {
      const Node& node = flow_.node(n);
      if (node.op->is_free()) continue;
      const std::size_t anchor = anchors_[units_.of_node[n]];
      loads_[anchor].seconds += flow_.arithmetic_seconds(n, cost_model);
      for (const ValueId result : node.results)
        loads_[anchor].seconds += bytes(result) / cost_model.cache_bytes_per_second;
      for (const ValueId operand : node.operands) {
        const auto maker = units_.maker(operand);
        if (!maker) continue;
        const ValueId root = flow_.root(operand);
        const std::size_t from = anchors_[*maker];
        auto& [first, last] = reach.try_emplace(root, from, from).first->second;
        first = std::min(first, anchor);
        last = std::max(last, anchor);
        if (is_backward(node) && !is_backward(flow_.node(*flow_.producer(root))) &&
            kept.insert(root).second) {
          loads_[anchor].sample += bytes(root) / samples_;
        }
      }
    }
    for (const auto& [value, span] : reach) {
      crossing_[span.first + 1] += bytes(value);
      crossing_[span.second + 1] -= bytes(value);
    }
    std::partial_sum(crossing_.begin(), crossing_.end(), crossing_.begin());
  }

  /// Between one layer and the next, only the place where least crosses is worth a cut.
  void find_cuts() {
    cuts_ = {0};
    std::optional<std::size_t> previous;
    for (const std::size_t layer : layers_) {
      if (previous) {
        const auto* gap = crossing_.data() + *previous + 1;
        cuts_.push_back(std::min_element(gap, gap + (layer - *previous)) - crossing_.data());
      }
      previous = layer;
    }
    if (previous) cuts_.push_back(loads_.size());
    before_.resize(loads_.size() + 1);
    std::partial_sum(loads_.begin(), loads_.end(), before_.begin() + 1);
  }

  /// Of the units [begin, end) as a stage that has `later` ones after it.
  [[nodiscard]] double cost(std::size_t begin, std::size_t end, int later,
                            std::optional<std::int64_t> budget) const {
    const Load& from = before_[begin];
    const Load& to = before_[end];
    const double sent = crossing_[begin] + crossing_[end];
    const double memory = to.standing - from.standing +
                          ((to.sample - from.sample + (sent / samples_)) * std::max(2 * later, 1));
    if (budget && memory > static_cast<double>(*budget)) return HUGE_VAL;
    // A high power makes the worst stage count most, and still settles the other cuts.
    return std::pow(budget ? to.seconds - from.seconds + (sent / link_) : memory, 8);
  }

  /// Each stage's first unit. Empty if no cuts keep inside the budget.
  [[nodiscard]] std::vector<std::size_t> balance(int stages,
                                                 std::optional<std::int64_t> budget) const {
    struct Best {
      double cost = HUGE_VAL;
      std::size_t begin = 0;
    };
    std::vector best(stages + 1, std::vector<Best>(cuts_.size()));  // by stages so far, and cut
    best[0][0].cost = 0;
    for (int s = 1; s <= stages; ++s) {
      for (std::size_t end = 1; end < cuts_.size(); ++end) {
        for (std::size_t begin = 0; begin < end; ++begin) {
          if (std::isinf(best[s - 1][begin].cost)) continue;
          const double own =
              best[s - 1][begin].cost + cost(cuts_[begin], cuts_[end], stages - s, budget);
          if (own < best[s][end].cost) best[s][end] = {own, begin};
        }
      }
    }
    if (std::isinf(best[stages].back().cost)) return {};
    std::vector<std::size_t> starts(stages);
    for (std::size_t end = cuts_.size() - 1, s = starts.size(); s > 0; --s) {
      end = best[s][end].begin;
      starts[s - 1] = cuts_[end];
    }
    return starts;
  }

  [[nodiscard]] double bytes(ValueId id) const { return static_cast<double>(flow_.bytes(id)); }

  Dataflow flow_;
  Units units_;
  std::vector<std::size_t> anchors_;
  std::map<const Leaf*, std::size_t> first_readers_;  // their anchors
  std::set<std::size_t> layers_;                      // the anchors that hold weights
  std::vector<Load> loads_;                           // by anchor
  std::vector<Load> before_;                          // the sum of those before each
  std::vector<double> crossing_;                      // bytes, at a cut before each unit
  std::vector<std::size_t> cuts_;
  double link_;
  double samples_ = 1;
};

}  // namespace

std::optional<int> Assignment::stage_of(const Node& node) const {
  const auto found = units.find(node.source);
  return found == units.end() ? std::nullopt : std::optional(found->second);
}

Graph number_sources(Graph model) {
  std::map<std::string, int> runs;
  std::string previous;
  for (Node& node : model.nodes) {
    const std::string source = node.source;
    if (source.empty() || source != previous) ++runs[source];
    if (source.empty() || runs[source] > 1) node.source = concat(source, "#", runs[source]);
    previous = source;
  }
  return model;
}

Assignment assign(const Graph& step, int stages, Optimizer optimizer, const Machine& machine,
                  std::optional<std::int64_t> budget) {
  return Cutter(step, optimizer, machine).run(stages, budget);
}

Assignment assign_like(const Graph& graph, const Assignment& other) {
  const Dataflow flow(graph);
  const Units units(flow);
  Assignment assignment{.stages = other.stages, .weights = other.weights};
  for (const Unit& unit : units.all) {
    int stage = unit.fed_by ? assignment.units.at(units.all[*unit.fed_by].name) : 0;
    if (const auto same = other.units.find(unit.name); same != other.units.end())
      stage = same->second;
    for (const Leaf* weight : unit.weights) {
      if (const auto home = other.weights.find(weight->name); home != other.weights.end())
        stage = home->second;
    }
    assignment.units[unit.name] = stage;
  }
  return assignment;
}

}  // namespace koila
