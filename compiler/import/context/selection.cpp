#include "compiler/import/context/selection.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <unordered_set>

#include "compiler/import/compose/shapes.h"
#include "compiler/import/context/axis_tracker.h"
#include "compiler/ir/operator.h"
#include "runtime/plan/output_size.h"

namespace koila {
namespace {

constexpr double kUnbounded = std::numeric_limits<double>::infinity();

/// Writes the nodes again in place, with new values, so that old types stay there to be followed.
class Resolver {
 public:
  Resolver(Graph& graph, const Selection& selection, bool packed)
      : graph_(&graph),
        builder_(graph),
        selection_(selection),
        bound_(graph.type(selection.mask).shape[0]),
        packed_(packed) {
    tracker_.start(graph, selection.stand_in, 0);
  }

  void run() {
    for (const Node& node : std::exchange(graph_->nodes, {})) rewrite(node);
    for (const Named& output : std::vector(graph_->outputs)) add_size(output);
    for (auto* list : {&graph_->outputs, &graph_->updates}) {
      for (Named& named : *list) named.value = renamed(named.value);
    }
  }

 private:
  struct Rows {
    Expr real;     // bool[bound]
    Expr repeats;  // i64[bound]: for each row, the real one that it equals
    Expr places;   // i64[bound]: its candidate
  };

  /// These are made at their first use, which comes after the mask.
  const Rows& rows() {
    if (rows_) return *rows_;
    const Expr mask = builder_[selection_.mask];
    const Expr own = arange(builder_, bound_);
    const Expr zero = value_of(builder_, 0);
    if (!packed_) {
      const Expr places = where(mask, own, amax(where(mask, own, zero), {0}));
      return rows_.emplace(mask, places, places);
    }
    const Expr real = lt(own, builder_[selection_.total]);
    const Expr repeats = where(real, own, zero);
    const Expr order = topk(cast(mask, DType::u8), 0, bound_, true).second;
    return rows_.emplace(real, repeats, take(order, 0, repeats));
  }

  ValueId renamed(ValueId value) {
    if (value == selection_.stand_in) return rows().places.id;
    const auto found = renamed_.find(value);
    return found == renamed_.end() ? value : found->second;
  }

  void rewrite(const Node& node) {
    const auto varies = [&](ValueId value) {
      return has_count(product(graph_->type(value).shape));
    };
    const bool is_full = node.op->is(Builtin::full);
    builder_.set_source(node.source);
    Node next = node;
    for (ValueId& operand : next.operands) operand = renamed(operand);
    if (!is_full && std::ranges::none_of(node.operands, varies) &&
        std::ranges::none_of(node.results, varies)) {
      for_each_size(next.attributes, [&](const Size& size) {
        if (has_count(size)) refuse(node);
      });
      graph_->nodes.push_back(next);
      return;
    }
    if (is_full) return rewrite_literal(node);
    if (packed_ && rewrite_by_position(node, next)) return;
    mask_operands(node, next.operands);
    for_each_size(next.attributes, [&](Size& size) { size = bounded(size); });
    // The rows are guarded where they are picked, and other operands where they meet the rows.
    const bool picks = node.op->is(Builtin::take) && !varies(node.operands[0]);
    for (std::size_t i = 0; !picks && varies(node.results[0]) && i < node.operands.size(); ++i) {
      if (!varies(node.operands[i]) && !literals_.contains(node.operands[i]))
        next.operands[i] = guarded(next.operands[i]);
    }
    for (std::size_t i = 0; i < node.operands.size(); ++i) {
      // With no row selected, the spare rows hold one that was not, such as a padding label.
      const Expr x = builder_[next.operands[i]];
      const auto safe = safe_filler(node, i, x.dtype());
      if (safe && varies(node.operands[i]) && node.operands[i] != selection_.stand_in)
        next.operands[i] = where(any_selected(), x, scalar_like(x, *safe)).id;
    }
    std::vector<ValueId> results = builder_.clone(next, next.operands);
    if (picks) results[0] = guarded(results[0]);
    for (std::size_t i = 0; i < results.size(); ++i) {
      renamed_[node.results[i]] = results[i];
      track_axis(node, node.results[i]);
    }
  }

  Expr any_selected() { return lt(value_of(builder_, 0), builder_[selection_.total]); }

  /// The value, with no gradient if no row is selected. Spare rows then have no real one to repeat,
  /// and their gradient of 0 may become a NaN.
  ValueId guarded(ValueId value) {
    const Expr x = builder_[value];
    if (!is_floating(x.dtype())) return value;
    return where(any_selected(), x, detach(x)).id;
  }

  /// The dimension of a value whose real elements come first when the rows are packed.
  [[nodiscard]] std::optional<int> packed_dim(ValueId value) const {
    const std::optional<Cut> cut = tracker_.cut_of(value);
    return cut && cut->part.outer == 1 ? std::optional(cut->dim) : std::nullopt;
  }

  /// Rewrites a node that works along the rows, and that finds the real ones where they would be
  /// without the spare ones. False for any other.
  bool rewrite_by_position(const Node& node, const Node& next) {
    const Operator& op = *node.op;
    const Signature s(*graph_, node);
    const auto made = [&](std::size_t i, Expr value, std::optional<Cut> cut) {
      renamed_[node.results[i]] = value.id;
      if (cut) tracker_.set(node.results[i], *cut);
      track_axis(node, node.results[i]);
      return true;
    };
    const Part whole{1, selection_.count, 1};
    if (op.is(Builtin::arange) && s.out().shape[0] == selection_.count)
      return made(0, rows().repeats, Cut{0, whole});
    const bool picks = op.is(Builtin::take) || op.is(Builtin::gather);
    if (!picks && !op.scans && !op.is(Builtin::scatter_add) && !op.is(Builtin::topk)) return false;
    const int dim = s.dim();
    if (picks && packed_dim(node.operands[0]) == dim) {
      std::optional<Cut> cut = tracker_.cut_of(node.operands[1]);
      if (cut) cut->dim = dim;
      return made(0, builder_[builder_.clone(next, next.operands)[0]], cut);
    }
    const Cut cut{dim, whole};
    if (tracker_.cut_of(node.operands[0]) != cut) return false;
    const auto tidy = [&](Expr x) { return take(x, dim, rows().repeats); };
    if (op.scans) {
      const std::vector<ValueId> results = builder_.clone(next, next.operands);
      for (std::size_t i = 0; i < results.size(); ++i) made(i, tidy(builder_[results[i]]), cut);
      return true;
    }
    if (op.is(Builtin::scatter_add)) {
      std::vector<ValueId> operands = next.operands;
      if (tracker_.cut_of(node.operands[1])) {
        operands[2] = masked(builder_[operands[2]], *tracker_.cut_of(node.operands[1]), 0).id;
      }
      return made(0, tidy(builder_[builder_.clone(next, operands)[0]]), cut);
    }
    if (!op.is(Builtin::topk) || s.get<Size>("k") != selection_.count) return false;

    // Spare rows sort last: as the worst value, and as the later among equals.
    const bool largest = s.get<bool>("largest");
    const Expr x = builder_[next.operands[0]];
    const bool real = is_floating(x.dtype());
    const double worst = largest ? -kUnbounded : real ? std::nan("") : kUnbounded;
    const Expr keys = masked(real ? x : cast(x, DType::i64), cut, worst);
    const Expr order = tidy(topk(keys, dim, bound_, largest).second);
    return made(0, gather(x, dim, order), cut) && made(1, order, cut);
  }

  void add_size(const Named& output) {
    if (!has_count(product(graph_->type(output.value).shape))) return;
    const std::optional<int> dim = packed_dim(output.value);
    if (!packed_ || !dim) fail("the rows of '", output.name, "' are not along one dimension");
    const std::string name = size_output(output.name, *dim);
    // A later selection among these rows has a size already.
    if (std::ranges::count(graph_->outputs, name, &Named::name) > 0) return;
    builder_.set_source(output.name);
    const Expr each = value_of(builder_, tracker_.cut_of(output.value)->part.inner);
    graph_->outputs.push_back({name, (builder_[selection_.total] * each).id});
  }

  [[noreturn]] static void refuse(const Node& node) {
    fail("the node ", node.source, " (", node.op->name,
         ") works along rows whose number depends on the data. ",
         "Such rows can be summed, sorted, indexed and written back; for anything else, keep all "
         "rows and mask them");
  }

  [[nodiscard]] bool has_count(const Size& size) const {
    return size.symbols().contains(selection_.count);
  }

  [[nodiscard]] Size bounded(const Size& size) const {
    return size.substitute(selection_.count, bound_);
  }

  /// Every value with the count in its shape must be on the trail, and only in one dimension.
  void track_axis(const Node& node, ValueId value) {
    const Shape shape = graph_->type(value).shape;
    const auto varying =
        std::ranges::count_if(shape, [&](const Size& size) { return has_count(size); });
    if (varying > 1) refuse(node);
    if (varying == 0 || tracker_.cut_of(value)) return;
    const auto dim = std::ranges::find(shape, Size(selection_.count));
    const bool repeats = node.op->is(Builtin::full) || node.op->is(Builtin::expand);
    if (dim == shape.end() || !repeats) refuse(node);
    tracker_.start(*graph_, value, static_cast<int>(dim - shape.begin()));
  }

  void rewrite_literal(const Node& node) {
    const Type type = graph_->type(node.results[0]);
    Shape shape = type.shape;
    for (Size& size : shape) size = bounded(size);
    const Scalar literal = literal_of(node);
    const Size* size = std::get_if<Size>(&literal);
    track_axis(node, node.results[0]);
    literals_.insert(node.results[0]);
    if (size == nullptr || !has_count(*size)) {
      if (shape == type.shape) return graph_->nodes.push_back(node);
      renamed_[node.results[0]] = full(builder_, shape, type.dtype, literal).id;
      return;
    }
    const Size base = size->substitute(selection_.count, 0);
    const Size slope = size->substitute(selection_.count, 1) - base;
    if (*size != base + slope * selection_.count) refuse(node);
    const Expr value =
        builder_[selection_.total] * value_of(builder_, slope) + value_of(builder_, base);
    renamed_[node.results[0]] = broadcast_to(cast(value, type.dtype), shape).id;
  }

  Expr masked(Expr x, const Cut& cut, double filler) {
    const Expr mask =
        expand(reshape(rows().real, {1, bound_, 1}), {cut.part.outer, bound_, cut.part.inner});
    return where(along(mask, cut.dim, x.rank()), x, scalar_like(x, filler));
  }

  ValueId masked(ValueId old_value, double filler) {
    return masked(builder_[renamed(old_value)], *tracker_.cut_of(old_value), filler).id;
  }

  void mask_operands(const Node& node, std::vector<ValueId>& operands) {
    const AxisTracker::Step step = tracker_.follow(*graph_, node);
    if (step == AxisTracker::Step::apart || step == AxisTracker::Step::along) return;
    if (node.op->is(Builtin::scatter_add) && !tracker_.cut_of(node.operands[0])) {
      operands[2] = masked(node.operands[2], 0);
      return;
    }
    if (step == AxisTracker::Step::mixes || !node.op->combiner) refuse(node);
    const Sink sink = *node.op->combiner;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      if (!tracker_.cut_of(node.operands[i])) continue;
      // Repeated integers leave an extreme as it is, and have no gradient to share.
      if (sink != Sink::sum && !is_floating(graph_->type(operands[i]).dtype)) continue;
      operands[i] = masked(node.operands[i], sink == Sink::sum   ? 0
                                             : sink == Sink::max ? -kUnbounded
                                                                 : kUnbounded);
    }
  }

  Graph* graph_;
  Builder builder_;
  Selection selection_;
  Size bound_;
  bool packed_;
  std::optional<Rows> rows_;
  AxisTracker tracker_;
  std::unordered_map<ValueId, ValueId> renamed_;
  std::unordered_set<ValueId> literals_;
};

}  // namespace

Selection select_true(Expr mask) {
  Builder& builder = *mask.builder;
  const Size candidates = mask.size(0);
  const Symbol count(concat("$selected", builder.graph().types.size()));
  builder.graph().hints[count.name()] = builder.hint(candidates);
  const Expr total = reshape(sum(cast(mask, DType::i64), {0}), {});
  return {count, builder.leaf(Role::temporary, count.name(), {DType::i64, {count}}).id, mask.id,
          total.id};
}

void resolve(Graph& graph, const Selection& selection) {
  for (const Guard& guard : graph.guards) {
    if ((guard.left - guard.right).symbols().contains(selection.count)) {
      fail("the node ", guard.source, " needs to know a number of rows that depends on the data");
    }
  }
  const Graph before = graph;
  try {
    Resolver(graph, selection, false).run();
  } catch (const Error&) {
    graph = before;
    Resolver(graph, selection, true).run();
  }
  std::erase_if(graph.leaves, [&](const Leaf& leaf) { return leaf.value == selection.stand_in; });
  graph.hints.erase(selection.count.name());
}

}  // namespace koila
