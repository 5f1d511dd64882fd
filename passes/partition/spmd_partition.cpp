#include "passes/partition/spmd_partition.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "compiler/ir/operator.h"
#include "compiler/ops/collectives.h"
#include "compiler/ops/effects.h"
#include "compiler/ops/math.h"
#include "passes/schedule/regions.h"
#include "passes/transform/rewriter.h"
#include "runtime/plan/output_size.h"
#include "runtime/plan/ranks.h"

namespace koila {
namespace {

constexpr std::int64_t kLeastBucket = std::int64_t{1} << 16;
constexpr std::int64_t kLargestBucket = std::int64_t{1} << 25;
constexpr std::int64_t kBuckets = 8;

const Leaf& leaf_of(const Graph& graph, ValueId id) {
  return *std::ranges::find(graph.leaves, id, &Leaf::value);
}

/// The part of an index that this rank has.
struct Span {
  Size start;
  Size length;
};

/// With the cut dimension written as its three parts, of which the middle one is `extent` long.
Expr in_three(Expr x, const Cut& cut, const Size& extent) {
  Shape shape = x.shape();
  const auto after = shape.erase(shape.begin() + cut.dim);
  shape.insert(after, {cut.part.outer, extent, cut.part.inner});
  return reshape(x, shape);
}

class SpmdPartitioner {
 public:
  SpmdPartitioner(const Graph& source, int ranks)
      : flow_(source),
        splitting_(propagate_batch(flow_)),
        graph_{.hints = source.hints, .guards = source.guards, .notes = source.notes} {
    for (const Seed& seed : batch_seeds(source)) {
      const auto batch = seed.cut.part.extent.symbol();
      if (!batch) continue;
      const Share& share = shares_.try_emplace(*batch, *batch).first->second;
      graph_.hints[share.first.name()] = 0;
      graph_.hints[share.length.name()] = flow_.hint(ceil_div(*batch, ranks));
      leaf_cuts_[seed.value] = seed.cut;
    }
    if (shares_.empty()) {
      fail("--ranks shares out the batch, and no input has a batch axis whose size is free. ",
           "Export the model with a dynamic axis, or name it with --batch-axis");
    }
    graph_.hints[rank_symbol().name()] = 0;
    graph_.hints[ranks_symbol().name()] = ranks;
  }

  Graph run() {
    find_shared_results();
    for (const Leaf& leaf : flow_.graph().leaves) add_leaf(leaf);
    // In this order, and each just before its first reader, collectives add no barrier.
    for (const Region& region : make_regions(flow_, splitting_)) {
      for (const NodeIndex n : region.nodes) add_node(n);
    }
    sum_gradients();
    return remove_dead(std::move(graph_));
  }

 private:
  struct Piece {
    Cut cut;
    Expr value;
  };

  [[nodiscard]] bool is_batch(const Size& size) const {
    return size.symbol() && shares_.contains(*size.symbol());
  }

  /// This rank's part of an extent that grows with the batch, such as that of cat([a, b]).
  [[nodiscard]] std::optional<Span> span_of(const Size& extent) const {
    for (const Symbol& symbol : extent.symbols()) {
      const auto found = shares_.find(symbol);
      if (found == shares_.end()) continue;
      const Share& share = found->second;
      const Size start = floor_div(extent * share.first, share.whole);
      return Span{start, floor_div(extent * (share.first + share.length), share.whole) - start};
    }
    return std::nullopt;
  }

  [[nodiscard]] Shape shape_of_share(ValueId id, const Cut& cut) const {
    Shape shape = flow_.graph().type(id).shape;
    shape[cut.dim] = cut.part.outer * span_of(cut.part.extent)->length * cut.part.inner;
    return shape;
  }

  /// None where every rank runs all of the node.
  [[nodiscard]] std::optional<Split> split_of(NodeIndex n) const {
    const auto& split = splitting_.splits[n];
    if (!split || split->factor < 0 || split->part.ragged || !span_of(split->part.extent))
      return std::nullopt;
    const Factor& factor = flow_.factors(n).factors[split->factor];
    const Operator& op = *flow_.node(n).op;
    const bool merges = op.combiner || op.merge_ranks;
    return factor.window || (factor.kind == Factor::Kind::reduce && !merges) ? std::nullopt : split;
  }

  void find_shared_results() {
    const Graph& source = flow_.graph();
    for (const Leaf& gradient : source.leaves) {
      for (const Leaf& input : source.leaves) {
        if (gradient.role == Role::input_gradient && input.role == Role::input &&
            input.name == gradient.name && leaf_cuts_.contains(input.value)) {
          leaf_cuts_[gradient.value] = leaf_cuts_[input.value];
        }
      }
    }
    for (NodeIndex n = 0; n < flow_.size(); ++n) {
      if (merge_of(flow_.node(n)) != Sink::assign) continue;
      const ValueId target = flow_.node(n).operands[0];
      const Leaf& output = leaf_of(source, target);
      // One whose size depends on the data is trimmed as a whole.
      const auto trims = [&](const Leaf& leaf) { return is_size_output(leaf.name, output.name); };
      if (output.role != Role::output || std::ranges::any_of(source.leaves, trims)) continue;
      const Shape& shape = source.type(target).shape;
      const auto axis = std::ranges::find_if(shape, [&](const Size& s) { return is_batch(s); });
      const auto split = split_of(n);
      if (split && split->part.outer == 1 && is_batch(split->part.extent)) {
        leaf_cuts_[target] = *cut_by(flow_.factors(n), flow_.factors(n).operands[0], *split);
      } else if (axis != shape.end()) {
        leaf_cuts_[target] = {static_cast<int>(axis - shape.begin()), {1, *axis, 1}};
      }
    }
  }

  void add_leaf(Leaf leaf) {
    const ValueId id = leaf.value;
    const Type& type = flow_.graph().type(id);
    if (const auto cut = leaf_cuts_.find(id); cut != leaf_cuts_.end()) {
      pieces_[id].push_back(
          {cut->second, builder_.leaf(leaf, {type.dtype, shape_of_share(id, cut->second)})});
    } else {
      leaf.batch_axis.reset();
      wholes_[id] = builder_.leaf(leaf, type);
    }
  }

  /// All of a value, on every rank.
  Expr whole(ValueId id) {
    if (const auto found = wholes_.find(id); found != wholes_.end()) return found->second;
    const auto n = flow_.producer(id);
    builder_.set_source(n ? flow_.node(*n) : Node{.source = leaf_of(flow_.graph(), id).name});
    if (n && flow_.node(*n).op->is_free()) {
      run_whole(*n);
    } else if (n && partials_.contains(*n)) {
      set_wholes(*n, merge(*n));
    } else {
      wholes_[id] = gather(pieces_.at(id).front(), flow_.graph().type(id).shape);
    }
    return wholes_.at(id);
  }

  Expr gather(const Piece& piece, const Shape& shape) {
    const Cut& cut = piece.cut;
    if (cut.part.outer == 1) return collectives_.gather(piece.value, cut.dim, shape[cut.dim]);
    const Expr unfolded = in_three(piece.value, cut, span_of(cut.part.extent)->length);
    return reshape(collectives_.gather(unfolded, cut.dim + 1, cut.part.extent), shape);
  }

  /// This rank's share of a value.
  Expr piece(ValueId id, const Cut& cut) {
    const auto find = [&] { return std::ranges::find(pieces_[id], cut, &Piece::cut); };
    if (const auto found = find(); found != pieces_[id].end()) return found->value;
    const auto n = flow_.producer(id);
    if (n && flow_.node(*n).op->is_free()) {
      if (const auto split = split_for(flow_.factors(*n), flow_.result_factors(*n, id), cut)) {
        run_share(*n, *split);
        if (const auto found = find(); found != pieces_[id].end()) return found->value;
      }
    }
    const auto [start, length] = *span_of(cut.part.extent);
    const Expr sliced =
        cut.part.outer == 1
            ? narrow(whole(id), cut.dim, start * cut.part.inner, length * cut.part.inner)
            : reshape(narrow(in_three(whole(id), cut, cut.part.extent), cut.dim + 1, start, length),
                      shape_of_share(id, cut));
    pieces_[id].push_back({cut, sliced});
    return sliced;
  }

  void set_wholes(NodeIndex n, const std::vector<Expr>& results) {
    for (std::size_t i = 0; i < results.size(); ++i) wholes_[flow_.node(n).results[i]] = results[i];
  }

  void run_whole(NodeIndex n) {
    set_wholes(n, builder_.clone_with(flow_.node(n), [&](ValueId id) { return whole(id); }));
  }

  void run_share(NodeIndex n, const Split& split) {
    const Node& node = flow_.node(n);
    const Factors& factors = flow_.factors(n);
    std::vector<ValueId> operands = node.operands;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const auto cut = cut_by(factors, factors.operands[i], split);
      operands[i] = (cut ? piece(operands[i], *cut) : whole(operands[i])).id;
    }
    const Signature all(flow_.graph(), node);
    const auto first = cut_by(factors, factors.results[0], split);
    const Shape shape = first ? shape_of_share(node.results[0], *first) : all.out().shape;
    const auto results = builder_.clone(for_chunk(all, graph_, operands, shape), operands);
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (const auto cut = cut_by(factors, factors.results[i], split)) {
        pieces_[node.results[i]].push_back({*cut, builder_[results[i]]});
      } else {
        partials_[n].push_back(builder_[results[i]]);
      }
    }
  }

  /// A reduction over the whole batch, from each rank's own.
  std::vector<Expr> merge(NodeIndex n) {
    const Node& node = flow_.node(n);
    const std::vector<Expr>& parts = partials_.at(n);
    const Part& part = splitting_.splits[n]->part;
    const Span span = *span_of(part.extent);
    if (node.op->combiner == Sink::sum) return {collectives_.sum(parts[0])};
    if (node.op->merge_ranks) {
      return node.op->merge_ranks(
          {flow_.graph(), node},
          {&collectives_, parts, span.start * part.inner, span.length, part.extent});
    }
    // A backend's own maximum may drop a NaN, and on some ranks only.
    const bool largest = node.op->combiner == Sink::max;
    const Expr own = narrow(unsqueeze(parts[0], 0), 0, 0, min(span.length, 1));
    const Expr all = collectives_.gather(own, 0, ranks_symbol(), largest ? -HUGE_VAL : HUGE_VAL);
    return {squeeze(largest ? amax(all, {0}) : amin(all, {0}), 0)};
  }

  void add_store(const Node& node, Sink sink) {
    const ValueId target = node.operands[0];
    const ValueId value = node.operands[1];
    const auto producer = flow_.producer(value);
    Expr stored;
    const auto cut = leaf_cuts_.find(target);
    if (cut != leaf_cuts_.end()) {
      stored = piece(value, cut->second);
    } else if (sink == Sink::assign) {
      stored = whole(value);
    } else if (producer && partials_.contains(*producer) && flow_.reader_count(value) == 1 &&
               flow_.node(*producer).op->combiner == sink) {
      stored = partials_[*producer][0];
    } else {
      // Every rank has all of this contribution, and their sum must count it once.
      stored = whole(value);
      builder_.set_source(node);
      stored = where(is_positive(builder_, rank_symbol()), scalar_like(stored, 0.0), stored);
    }
    const Expr into = cut != leaf_cuts_.end() ? piece(target, cut->second) : whole(target);
    builder_.set_source(node);
    store(into, stored, sink);
  }

  void add_node(NodeIndex n) {
    const Node& node = flow_.node(n);
    if (node.op->is(Builtin::pause)) {
      fail("--ranks needs the loss in the plan. Give --loss or --loss-model, or use --inference");
    }
    if (const auto sink = merge_of(node)) {
      add_store(node, *sink);
    } else if (const auto split = split_of(n)) {
      run_share(n, *split);
    } else {
      run_whole(n);
    }
  }

  void sum_gradients() {
    std::vector<Expr> gradients;
    std::int64_t bytes = 0;
    for (const Leaf& leaf : flow_.graph().leaves) {
      if ((leaf.role != Role::gradient && leaf.role != Role::input_gradient) ||
          leaf_cuts_.contains(leaf.value)) {
        continue;
      }
      gradients.push_back(whole(leaf.value));
      bytes += flow_.bytes(leaf.value);
    }
    if (gradients.empty()) return;
    builder_.set_source("the gradients of all ranks");
    collectives_.sum_in_place(
        gradients, std::min(bytes, std::clamp(bytes / kBuckets, kLeastBucket, kLargestBucket)));
  }

  Dataflow flow_;
  Splitting splitting_;
  Graph graph_;
  Builder builder_{graph_};
  Collectives collectives_{builder_};
  std::map<Symbol, Share> shares_;
  std::map<ValueId, Cut> leaf_cuts_;  // of the leaves that become shares
  std::map<ValueId, Expr> wholes_;
  std::map<ValueId, std::vector<Piece>> pieces_;
  std::map<NodeIndex, std::vector<Expr>> partials_;
};

}  // namespace

Graph spmd_partition(const Graph& graph, int ranks) { return SpmdPartitioner(graph, ranks).run(); }

}  // namespace koila
