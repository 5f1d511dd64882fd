#include "passes/transform/rewriter.h"

#include <algorithm>
#include <memory_resource>
#include <ranges>
#include <unordered_map>
#include <utility>

namespace koila {
namespace {

constexpr int kMaxPasses = 12;

bool same_work(const Node& a, const Node& b) {
  return a.op == b.op && a.operands == b.operands && a.attributes == b.attributes &&
         a.pinned == b.pinned &&
         (!a.op->is(Builtin::full) || same_literal(literal_of(a), literal_of(b)));
}

}  // namespace

Graph Rewriter::run(Graph graph, const Rule& rule) {
  bool changed = true;
  for (int i = 0; changed && i < kMaxPasses; ++i) {
    graph = remove_dead(std::move(graph));
    changed = Rewriter(graph).pass(rule);
  }
  return remove_dead(std::move(graph));
}

bool Rewriter::pass(const Rule& rule) {
  std::vector<ValueId> current(graph_.types.size());
  for (std::size_t i = 0; i < current.size(); ++i) current[i] = static_cast<ValueId>(i);
  readers_.resize(graph_.types.size());
  for (const Node& node : graph_.nodes) {
    for (const ValueId operand : node.operands) ++readers_[index(operand)];
  }
  for (const auto* named : {&graph_.outputs, &graph_.updates}) {
    for (const Named& entry : *named) readers_[index(entry.value)] += 2;
  }
  const auto replace = [&](ValueId old, ValueId value) {
    current[index(old)] = value;
    readers_.resize(graph_.types.size());
    readers_[index(value)] += readers_[index(old)];
  };

  bool changed = false;
  std::pmr::monotonic_buffer_resource memory;
  std::pmr::unordered_multimap<std::size_t, std::size_t> seen(graph_.nodes.size(), &memory);
  std::vector<Node> nodes = std::exchange(graph_.nodes, {});
  graph_.nodes.reserve(nodes.size());
  for (Node& node : nodes) {
    for (ValueId& operand : node.operands) operand = current[index(operand)];
    if (node.op->has_effect()) {
      graph_.nodes.push_back(std::move(node));
      continue;
    }
    builder_.set_source(node);
    const auto better = node.results.size() == 1 ? rule(*this, node) : std::nullopt;
    if (better && better->type() == graph_.type(node.results[0])) {
      replace(node.results[0], better->id);
      changed = true;
      continue;
    }
    std::size_t hash = std::hash<const Operator*>()(node.op);
    for (const ValueId operand : node.operands) hash = (hash * 1'000'003) + index(operand);
    const auto [first, last] = seen.equal_range(hash);
    const auto twin = std::find_if(first, last, [&](const auto& other) {
      return same_work(graph_.nodes[other.second], node);
    });
    if (twin == last) {
      seen.emplace(hash, graph_.nodes.size());
      graph_.nodes.push_back(std::move(node));
      continue;
    }
    for (std::size_t i = 0; i < node.results.size(); ++i) {
      replace(node.results[i], graph_.nodes[twin->second].results[i]);
    }
    changed = true;
  }
  for (auto* named : {&graph_.outputs, &graph_.updates}) {
    for (Named& entry : *named) entry.value = current[index(entry.value)];
  }
  return changed;
}

std::optional<Node> Rewriter::producer(Expr x) {
  const Node* node = builder_.producer(x.id);
  return node != nullptr ? std::optional(*node) : std::nullopt;
}

std::optional<Node> Rewriter::made_by(Expr x, Builtin op) {
  const Node* node = builder_.producer(x.id);
  return node != nullptr && node->op->is(op) ? std::optional(*node) : std::nullopt;
}

std::optional<Node> Rewriter::made_by(Expr x, Opcode op) {
  const Node* node = builder_.producer(x.id);
  return node != nullptr && node->op->opcode == op ? std::optional(*node) : std::nullopt;
}

std::optional<double> Rewriter::number(Expr x) {
  const auto node = made_by(x, Builtin::full);
  if (!node) return std::nullopt;
  const Scalar value = literal_of(*node);
  if (const auto* real = std::get_if<double>(&value)) return *real;
  const auto whole = std::get<Size>(value).constant();
  constexpr std::int64_t kExact = std::int64_t{1} << 53;
  if (!whole || *whole > kExact || *whole < -kExact) return std::nullopt;
  return static_cast<double>(*whole);
}

bool Rewriter::has_one_reader(Expr x) const {
  return index(x.id) < readers_.size() && readers_[index(x.id)] == 1;
}

Graph remove_dead(Graph graph) {
  std::vector<bool> needed(graph.types.size());
  for (const auto* named : {&graph.outputs, &graph.updates}) {
    for (const Named& entry : *named) needed[index(entry.value)] = true;
  }
  const auto is_needed = [&](ValueId id) { return needed[index(id)]; };
  for (Node& node : std::views::reverse(graph.nodes)) {
    if (!node.op->has_effect() && std::ranges::none_of(node.results, is_needed)) {
      node.op = nullptr;
      continue;
    }
    for (const ValueId operand : node.operands) needed[index(operand)] = true;
  }
  std::erase_if(graph.nodes, [](const Node& node) { return node.op == nullptr; });
  std::erase_if(graph.leaves, [&](const Leaf& leaf) {
    return (leaf.role == Role::constant || leaf.role == Role::seed) && !is_needed(leaf.value);
  });
  return graph;
}

}  // namespace koila
