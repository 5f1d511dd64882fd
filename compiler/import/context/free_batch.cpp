#include "compiler/import/context/free_batch.h"

#include <algorithm>

#include "compiler/import/compose/shapes.h"
#include "compiler/ir/operator.h"

namespace koila {
namespace {

bool divides(const Size& a, const Size& b) { return a != 0 && divide_exactly(b, a).has_value(); }

/// The dimension that holds a factor of `extent`, if `ahead` is the product of those before it.
std::optional<int> dim_holding(const Shape& shape, const Size& ahead, std::int64_t extent) {
  Dims fitting;
  Size before = 1;
  for (int dim = 0; dim < std::ssize(shape); before = before * shape[dim++]) {
    if (!divides(before, ahead) || !divides(ahead * extent, before * shape[dim])) continue;
    if (shape[dim] == extent) return dim;
    fitting.push_back(dim);
  }
  // A factor of 1 fits on both sides of a border. The last dimension is the one that layers mix.
  if (fitting.size() > 1 && fitting.back() + 1 == std::ssize(shape)) fitting.pop_back();
  return fitting.empty() ? std::nullopt : std::optional(fitting.back());
}

/// True if the value's slices along `dim` are provably equal: a few nodes before it, that dimension
/// comes from a literal or from broadcasting.
bool repeats(const Graph& graph, const std::vector<std::optional<std::size_t>>& producers,
             ValueId value, std::size_t dim, int reach) {
  if (reach == 0 || !producers[index(value)]) return false;
  const Node& node = graph.nodes[*producers[index(value)]];
  const Factors factors = factors_of(graph, node);
  const std::vector<int>& own =
      factors.results[std::ranges::find(node.results, value) - node.results.begin()][dim];
  if (own.size() != 1 || factors.factors[own[0]].kind != Factor::Kind::parallel ||
      factors.factors[own[0]].window) {
    return false;
  }
  for (std::size_t i = 0; i < node.operands.size(); ++i) {
    for (std::size_t at = 0; at < factors.operands[i].size(); ++at) {
      if (std::ranges::count(factors.operands[i][at], own[0]) > 0 &&
          !repeats(graph, producers, node.operands[i], at, reach - 1)) {
        return false;
      }
    }
  }
  return true;
}

}  // namespace

FreeBatch::FreeBatch(const Graph& graph, Symbol batch, std::int64_t exported)
    : batch_(batch), exported_(exported) {
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.batch_axis && graph.type(leaf.value).shape[*leaf.batch_axis] == batch) {
      tracker_.start(graph, leaf.value, *leaf.batch_axis);
    }
  }
}

void FreeBatch::catch_up(const Graph& graph) {
  for (; nodes_seen_ < graph.nodes.size(); ++nodes_seen_) {
    const Node& node = graph.nodes[nodes_seen_];
    const AxisTracker::Step step = tracker_.follow(graph, node);
    if (step == AxisTracker::Step::mixes ||
        (step == AxisTracker::Step::reduces && !allowed_.contains(node.source))) {
      fail("the node ", node.source, " works across the batch");
    }
    if (exported_ == 1) check_nothing_shared(graph, node, step);
  }
}

void FreeBatch::check_nothing_shared(const Graph& graph, const Node& node, AxisTracker::Step step) {
  if (node.op->random && !product(graph.type(node.results[0]).shape).symbols().contains(batch_)) {
    fail("the node ", node.source, " would draw the same numbers for all samples");
  }
  std::optional<std::string> origin;
  if (step == AxisTracker::Step::reduces) origin = node.source;
  for (const ValueId operand : node.operands) {
    const auto found = pooled_.find(operand);
    if (found == pooled_.end()) continue;
    // A layer's own use of its statistics is what BatchNorm means.
    if (step == AxisTracker::Step::along && found->second != node.source)
      fail("the node ", found->second, " would give each sample the whole batch's mean");
    if (step == AxisTracker::Step::apart) origin = found->second;
  }
  if (!origin) return;
  for (const ValueId result : node.results) pooled_[result] = *origin;
}

Shape FreeBatch::target(Expr x, const Shape& shape) {
  catch_up(x.builder->graph());
  const std::optional<Cut> cut = tracker_.cut_of(x.id);
  if (!cut || product(shape).symbols().contains(batch_)) return shape;
  Shape freed = infer_shape(*x.builder, shape, product(x.shape()).substitute(batch_, exported_));
  const Size ahead = product(part_of(x.shape(), 0, cut->dim)) * cut->part.outer;
  const std::optional<int> dim = dim_holding(freed, ahead, exported_);
  if (!dim) fail("the shape ", shape, " has no place for the batch");
  freed[*dim] = floor_div(freed[*dim], exported_) * batch_;
  return freed;
}

void FreeBatch::spread(std::vector<Expr>& parts) {
  catch_up(parts[0].builder->graph());
  const auto batched =
      std::ranges::find_if(parts, [&](Expr x) { return tracker_.cut_of(x.id).has_value(); });
  if (batched == parts.end() || exported_ != 1) return;
  const int dim = tracker_.cut_of(batched->id)->dim;
  for (Expr& part : parts) {
    Shape shape = part.shape();
    if (dim >= part.rank() || shape[dim] != 1) continue;
    shape[dim] = batch_;
    part = expand(part, shape);
  }
}

Expr FreeBatch::stretch(Expr x, int dim) const {
  constexpr int kReach = 12;
  const Graph& graph = x.builder->graph();
  Shape shape = x.shape();
  if (dim >= x.rank() || shape[dim] != exported_ ||
      !repeats(graph, producers_of(graph), x.id, dim, kReach)) {
    return x;
  }
  shape[dim] = batch_;
  return expand(narrow(x, dim, 0, 1), shape);
}

void FreeBatch::prove(const Graph& graph) {
  catch_up(graph);
  for (const Named& output : graph.outputs) {
    const std::optional<Cut> cut = tracker_.cut_of(output.value);
    if (cut && cut->part.outer != 1) fail("the samples are not apart in '", output.name, "'");
  }
  for (const Guard& guard : graph.guards) {
    const Size room = guard.right - guard.left;
    if (room.symbols().contains(batch_) &&
        (guard.equal || !provably_at_most(0, room.substitute(batch_, exported_)))) {
      fail("the node ", guard.source, " depends on the size of the batch");
    }
  }
}

}  // namespace koila
