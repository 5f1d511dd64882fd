#include "passes/transform/split_parts.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "compiler/ir/control_flow.h"
#include "compiler/ir/operator.h"
#include "compiler/ops/math.h"
#include "runtime/plan/parts.h"

namespace koila {
namespace {

std::set<Symbol> data_sizes_in(const Shape& sizes) {
  std::set<Symbol> symbols;
  for (const Size& size : sizes) symbols.merge(size.symbols());
  std::erase_if(symbols, [](Symbol symbol) { return !is_data_size(symbol.name()); });
  return symbols;
}

class PartSplitter {
 public:
  PartSplitter(const Graph& graph, bool trains)
      : graph_(graph),
        blocks_(graph.control->blocks),
        trains_(trains),
        producers_(producers_of(graph)),
        needed_(graph.types.size()),
        from_floats_(graph.types.size()),
        levels_(graph.types.size()),
        homes_(graph.nodes.size()) {
    blocks_.back().guards = graph.guards;
    for (const Leaf& leaf : graph.leaves) {
      leaves_[leaf.value] = &leaf;
      from_floats_[index(leaf.value)] = is_floating(graph.type(leaf.value).dtype);
      if (leaf.role == Role::input) inputs_.push_back(&leaf);
    }
  }

  /// The last is what remains of the graph.
  std::vector<GraphPart> run() {
    drop_unneeded();
    std::vector<std::vector<std::size_t>> nodes(blocks_.size());
    for (std::size_t n = 0; n < graph_.nodes.size(); ++n) {
      const ValueId result = graph_.nodes[n].results.at(0);
      const auto after = std::ranges::upper_bound(blocks_, result, {}, &BasicBlock::first);
      nodes.at(after - blocks_.begin() - 1).push_back(n);
    }
    std::vector<std::size_t> starts;
    for (std::size_t b = 0; b < blocks_.size(); ++b) {
      starts.push_back(cuts_.size());
      cut_block(blocks_[b], nodes[b]);
    }
    for (std::size_t b = 0; b + 1 < blocks_.size(); ++b) {
      PartCut& last = cuts_[starts[b + 1] - 1];
      last.next = starts.at(blocks_[b].next);
      if (const auto otherwise = blocks_[b].otherwise) last.otherwise = starts.at(*otherwise);
    }
    while (pass_on()) {
    }
    std::vector<GraphPart> parts;
    parts.reserve(cuts_.size());
    for (const PartCut& cut : cuts_) parts.push_back({build(cut), cut.next, cut.otherwise});
    return parts;
  }

 private:
  struct PartCut {
    std::set<std::size_t> nodes;
    std::set<ValueId> leaves;
    std::set<ValueId> carried;  // it reads them, or holds them for a later part
    std::map<std::string, ValueId> outputs;
    std::vector<Guard> guards;
    std::size_t next = 0;
    std::optional<std::size_t> otherwise;
  };

  [[nodiscard]] std::set<Symbol> data_sizes_of(const Node& node) const {
    Shape sizes;
    Attributes attributes = node.attributes;
    for_each_size(attributes, [&](const Size& size) { sizes.push_back(size); });
    for (const ValueId result : node.results)
      std::ranges::copy(graph_.type(result).shape, std::back_inserter(sizes));
    return data_sizes_in(sizes);
  }

  [[nodiscard]] std::string carried_name(ValueId value) const {
    const auto producer = producers_[index(value)];
    if (!producer) return leaves_.at(value)->name;
    return concat('%', index(value), " from ", graph_.nodes[*producer].source);
  }

  /// Removes the reads and assignments that nothing depends on.
  void drop_unneeded() {
    const auto target = [](const Named& named) {
      const auto symbol = symbol_set_by(named.name);
      return symbol ? symbol->name() : named.name;
    };
    std::map<std::string, std::vector<ValueId>> unasked;
    for (const BasicBlock& block : blocks_) {
      for (const auto* list : {&block.reads, &block.assignments}) {
        for (const Named& named : *list) unasked[target(named)].push_back(named.value);
      }
    }
    std::vector<ValueId> pending;
    const auto ask = [&](const std::string& name) {
      if (const auto found = unasked.extract(name))
        std::ranges::copy(found.mapped(), std::back_inserter(pending));
    };
    const auto ask_sizes = [&](const std::set<Symbol>& symbols) {
      for (const Symbol symbol : symbols) ask(symbol.name());
    };
    ask(std::string(kCondition));
    for (const BasicBlock& block : blocks_) {
      for (const Guard& guard : block.guards) ask_sizes(data_sizes_in({guard.left, guard.right}));
    }
    for (const Leaf* input : inputs_) pending.push_back(input->value);
    for (const Named& result : results()) pending.push_back(result.value);
    while (!pending.empty()) {
      const ValueId value = pending.back();
      pending.pop_back();
      if (needed_[index(value)]) continue;
      needed_[index(value)] = true;
      if (const auto producer = producers_[index(value)]) {
        ask_sizes(data_sizes_of(graph_.nodes[*producer]));
        std::ranges::copy(graph_.nodes[*producer].operands, std::back_inserter(pending));
      } else {
        ask_sizes(data_sizes_in(graph_.type(value).shape));
        if (leaves_.at(value)->role == Role::carried) ask(carried_name(value));
      }
    }
    for (BasicBlock& block : blocks_) {
      for (auto* list : {&block.reads, &block.assignments})
        std::erase_if(*list, [&](const Named& named) { return unasked.contains(target(named)); });
    }
  }

  [[nodiscard]] std::vector<Named> results() const {
    std::vector<Named> all = graph_.outputs;
    all.insert(all.end(), graph_.updates.begin(), graph_.updates.end());
    return all;
  }

  /// A value's level is the longest chain of its block's reads that it waits for. The block gets a
  /// part for each level, so sizes that do not depend on each other are read together.
  void cut_block(const BasicBlock& block, const std::vector<std::size_t>& nodes) {
    std::map<Symbol, ValueId> read_from;
    for (const Named& read : block.reads) read_from[symbol_set_by(read.name).value()] = read.value;
    const auto level_of = [&](ValueId id) { return id < block.first ? 0 : levels_[index(id)]; };
    const auto known_at = [&](const std::set<Symbol>& symbols) {
      std::size_t level = 0;
      for (const Symbol symbol : symbols) {
        if (const auto found = read_from.find(symbol); found != read_from.end())
          level = std::max(level, level_of(found->second) + 1);
      }
      return level;
    };
    for (const std::size_t n : nodes) {
      const Node& node = graph_.nodes[n];
      std::size_t level = known_at(data_sizes_of(node));
      bool from_floats = false;
      for (const ValueId operand : node.operands) {
        level = std::max(level, level_of(operand));
        from_floats = from_floats || from_floats_[index(operand)];
      }
      for (const ValueId result : node.results) {
        levels_[index(result)] = level;
        from_floats_[index(result)] = from_floats || is_floating(graph_.type(result).dtype);
      }
    }

    const std::size_t first = cuts_.size();
    std::size_t last = first;
    for (const Named& read : block.reads) last = std::max(last, first + level_of(read.value) + 1);
    cuts_.resize(last + 1);
    for (const Named& read : block.reads)
      cuts_[first + level_of(read.value)].outputs[read.name] = read.value;
    for (const Named& each : block.assignments) cuts_[last].outputs[each.name] = each.value;
    for (const Guard& guard : block.guards)
      cuts_[first + known_at(data_sizes_in({guard.left, guard.right}))].guards.push_back(guard);

    const bool ends = &block == &blocks_.back();
    for (std::size_t part = first; part <= last; ++part) {
      cuts_[part].next = part + 1;
      for (const auto& [name, value] : std::map(cuts_[part].outputs)) compute(part, value, false);
    }
    for (const Named& result : ends ? results() : std::vector<Named>())
      compute(last, result.value, trains_);
    // What a later block reads cannot wait for it, since that may be skipped or repeated.
    for (const std::size_t n : ends ? std::vector<std::size_t>() : nodes) {
      for (const ValueId result : graph_.nodes[n].results) {
        if (needed_[index(result)] && !homes_[n] && !is_cheap(n)) compute(last, result, false);
      }
    }
  }

  [[nodiscard]] bool is_cheap(std::size_t n) const {
    return graph_.nodes[n].op->is_free() || graph_.nodes[n].op->is(Builtin::arange);
  }

  /// Gives a part a value, with all that it takes. One that `recomputes` is given only integers and
  /// masks that came from floats: rounding could change those, and they must agree with the sizes.
  void compute(std::size_t part, ValueId root, bool recomputes) {
    PartCut& cut = cuts_[part];
    for (std::vector<ValueId> pending{root}; !pending.empty();) {
      const ValueId value = pending.back();
      pending.pop_back();
      const auto n = producers_[index(value)];
      if (!n) {
        (leaves_.at(value)->role == Role::carried ? cut.carried : cut.leaves).insert(value);
        continue;
      }
      if (cut.nodes.contains(*n)) continue;
      const bool is_decision = from_floats_[index(value)] && !is_floating(graph_.type(value).dtype);
      if (const auto home = homes_[*n]; home && (!recomputes || is_decision)) {
        cut.carried.insert(value);
        cuts_[*home].outputs[carried_name(value)] = value;
        continue;
      }
      cut.nodes.insert(*n);
      if (!is_cheap(*n) && !homes_[*n]) homes_[*n] = part;
      std::ranges::copy(graph_.nodes[*n].operands, std::back_inserter(pending));
    }
  }

  /// Makes each part hold what the next ones are given, unless it makes that. True if any changed.
  bool pass_on() {
    bool changed = false;
    for (std::size_t part = cuts_.size() - 1; part-- > 0;) {
      PartCut& cut = cuts_[part];
      for (const std::size_t next : {cut.next, cut.otherwise.value_or(cut.next)}) {
        for (const ValueId value : cuts_[next].carried) {
          if (!cut.outputs.contains(carried_name(value)))
            changed = cut.carried.insert(value).second || changed;
        }
      }
    }
    return changed;
  }

  /// The axis that is like an input's batch axis. A wrong guess can only cost memory.
  [[nodiscard]] std::optional<int> batch_axis_of(const Shape& shape) const {
    for (const Leaf* input : inputs_) {
      if (!input->batch_axis) continue;
      const int axis = *input->batch_axis;
      const Size& batch = graph_.type(input->value).shape[axis];
      if (axis < std::ssize(shape) && shape[axis] == batch) return axis;
      const auto found = std::ranges::find(shape, batch);
      if (!batch.constant() && found != shape.end()) return found - shape.begin();
    }
    return std::nullopt;
  }

  [[nodiscard]] Graph build(const PartCut& cut) const {
    const bool is_rest = &cut == &cuts_.back();
    Graph graph{.hints = graph_.hints, .guards = cut.guards};
    Builder builder(graph);
    std::unordered_map<ValueId, ValueId> own;
    for (const Leaf& leaf : graph_.leaves) {
      const Type& type = graph_.type(leaf.value);
      const bool is_read = cut.leaves.contains(leaf.value);
      // Inputs take memory whether they are read or not, and give the model's symbols their values.
      const bool is_there = leaf.role == Role::input && data_sizes_in(type.shape).empty();
      if (leaf.role == Role::carried || !(is_read || is_there || is_rest)) continue;
      own[leaf.value] = builder.leaf(leaf, type).id;
      if (!is_read) graph.leaves.back().batch_axis.reset();
    }
    for (const ValueId value : cut.carried) {
      own[value] = builder.leaf(Role::carried, carried_name(value), graph_.type(value)).id;
    }
    std::set<ValueId> read;
    for (const std::size_t n : cut.nodes) {
      Node& node = graph.nodes.emplace_back(graph_.nodes[n]);
      for (ValueId& operand : node.operands) read.insert(operand = own.at(operand));
      for (ValueId& result : node.results)
        result = own[result] = graph.add_value(graph_.type(result));
    }
    for (Leaf& leaf : graph.leaves) {
      if (leaf.role == Role::carried && read.contains(leaf.value))
        leaf.batch_axis = batch_axis_of(graph.type(leaf.value).shape);
    }
    if (is_rest) {
      graph.notes = graph_.notes;
      for (const auto& [name, id] : graph_.outputs) graph.outputs.push_back({name, own.at(id)});
      for (const auto& [name, id] : graph_.updates) graph.updates.push_back({name, own.at(id)});
    }
    for (const auto& [name, id] : cut.outputs) graph.outputs.push_back({name, own.at(id)});
    // A graph needs an output, even if the part only passes control on.
    if (graph.outputs.empty())
      graph.outputs.push_back({std::string(kCondition), full(builder, {}, DType::i64, 1).id});
    return graph;
  }

  const Graph& graph_;
  std::vector<BasicBlock> blocks_;
  bool trains_;
  std::vector<std::optional<std::size_t>> producers_;
  std::unordered_map<ValueId, const Leaf*> leaves_;
  std::vector<const Leaf*> inputs_;
  std::vector<bool> needed_;  // these three are by value
  std::vector<bool> from_floats_;
  std::vector<std::size_t> levels_;
  std::vector<std::optional<std::size_t>> homes_;  // by node: the part that computes it
  std::vector<PartCut> cuts_;
};

}  // namespace

std::vector<GraphPart> split_parts(Graph& graph, bool trains) {
  if (!graph.control) return {};
  std::vector<GraphPart> parts = PartSplitter(graph, trains).run();
  graph = std::move(parts.back().graph);
  parts.pop_back();
  return parts;
}

}  // namespace koila
