#include "passes/schedule/propagate.h"

#include <algorithm>
#include <tuple>

#include "compiler/ir/operator.h"
#include "compiler/ops/effects.h"
#include "passes/schedule/halos.h"

namespace koila {
namespace {

/// A store that takes a partial result has this factor, which is in none of its dimensions.
constexpr int kPartial = -1;
constexpr int kMaxRestarts = 16;

class Propagation {
 public:
  Propagation(const Dataflow& flow, const std::vector<Seed>& seeds)
      : flow_(flow), sliced_(flow.graph().types.size()) {
    result_.splits.resize(flow.size());
    result_.seeds.resize(flow.size());
    for (std::size_t i = 0; i < seeds.size(); ++i) {
      result_.seed_names.push_back(seeds[i].name);
      const auto same_batch = [&](const Seed& other) {
        return &other == &seeds[i] ||
               (!flow.producer(seeds[i].value) && other.cut.part == seeds[i].cut.part);
      };
      priorities_.push_back(std::ranges::find_if(seeds, same_batch) - seeds.begin());
      if (!flow.producer(seeds[i].value)) sliced_[index(seeds[i].value)] = {{seeds[i].cut, i}};
      ask_for(seeds[i].value, seeds[i].cut, i);
    }
  }

  Splitting run() {
    do {
      changed_ = false;
      for (NodeIndex n = 0; n < flow_.size(); ++n) follow_operands(n);
      for (NodeIndex n = flow_.size(); n-- > 0;) ask_producers(n);
    } while (changed_);
    for (NodeIndex n = 0; n < flow_.size(); ++n) keep_partial(n);
    result_.grain = grain_of(flow_, result_);
    for (NodeIndex n = 0; n < flow_.size(); ++n) result_.reads.push_back(reads_of(n));
    return std::move(result_);
  }

 private:
  struct Sliced {
    Cut cut;
    std::size_t seed;
  };

  [[nodiscard]] bool is_open(NodeIndex n) const {
    return !result_.splits[n] && !flow_.node(n).op->is_free();
  }

  void assign(NodeIndex n, const Split& split, std::size_t seed) {
    result_.splits[n] = split;
    result_.seeds[n] = seed;
    changed_ = true;
    for (const ValueId result : flow_.node(n).results) {
      if (const auto cut = cut_of(flow_, result_, result)) sliced_[index(result)] = {{*cut, seed}};
    }
  }

  /// The cut that a split needs of an operand's root.
  [[nodiscard]] std::optional<Cut> needed(NodeIndex n, std::size_t i, const Split& split) const {
    const auto cut = cut_by(flow_.factors(n), flow_.factors(n).operands[i], split);
    return cut ? flow_.to_root(flow_.node(n).operands[i], *cut) : std::nullopt;
  }

  [[nodiscard]] bool arrives_sliced(NodeIndex n, std::size_t i, const Split& split) const {
    const auto& have = sliced_[index(flow_.root(flow_.node(n).operands[i]))];
    return have && needed(n, i, split) == have->cut;
  }

  /// Of the splits that its sliced operands suggest, takes the one that keeps most bytes in chunks.
  void follow_operands(NodeIndex n) {
    if (!is_open(n)) return;
    const Node& node = flow_.node(n);
    const auto& operands = node.operands;
    std::optional<Split> best;
    using Rank = std::tuple<std::size_t, std::int64_t, std::size_t>;  // the least wins
    Rank rank;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const auto& have = sliced_[index(flow_.root(operands[i]))];
      if (!have) continue;
      const auto cut = flow_.from_root(operands[i], have->cut);
      const auto split =
          cut ? split_for(flow_.factors(n), flow_.factors(n).operands[i], *cut) : std::nullopt;
      if (!split || split == best) continue;
      std::int64_t bytes = 0;
      for (std::size_t j = 0; j < operands.size(); ++j) {
        if (arrives_sliced(n, j, *split)) bytes += flow_.bytes(flow_.root(operands[j]));
      }
      // Merging by a rule costs more than adding, so results that need none count too.
      for (std::size_t j = 0; node.op->merge && j < node.results.size(); ++j) {
        if (cut_by(flow_.factors(n), flow_.factors(n).results[j], *split))
          bytes += flow_.bytes(node.results[j]);
      }
      const Rank own{priorities_[have->seed], -bytes, have->seed};
      if (!best || own < rank) std::tie(best, rank) = std::pair(split, own);
    }
    if (best) assign(n, *best, std::get<2>(rank));
  }

  void ask_for(ValueId root, const Cut& cut, std::size_t seed) {
    const auto producer = flow_.producer(root);
    if (!producer || !is_open(*producer)) return;
    const auto split =
        split_for(flow_.factors(*producer), flow_.result_factors(*producer, root), cut);
    if (split) assign(*producer, *split, seed);
  }

  void ask_producers(NodeIndex n) {
    const auto split = result_.splits[n];
    const auto& operands = flow_.node(n).operands;
    for (std::size_t i = 0; split && i < operands.size(); ++i) {
      const auto producer = flow_.producer(flow_.root(operands[i]));
      if (!producer || !is_open(*producer)) continue;
      if (const auto cut = needed(n, i, *split))
        ask_for(flow_.root(operands[i]), *cut, result_.seeds[n]);
    }
  }

  /// A store that merges as its value's chunks do can take each chunk's partial result.
  void keep_partial(NodeIndex n) {
    const auto merge = merge_of(flow_.node(n));
    if (!merge) return;
    const ValueId value = flow_.node(n).operands[1];
    const auto producer = flow_.producer(value);
    if (!producer || sliced_[index(value)] || flow_.reader_count(value) != 1) return;
    const auto& split = result_.splits[*producer];
    if (split && flow_.node(*producer).op->combiner == merge) {
      assign(n, {kPartial, split->part}, result_.seeds[*producer]);
    }
  }

  std::vector<Read> reads_of(NodeIndex n) {
    std::vector<Read> reads;
    const Node& node = flow_.node(n);
    const auto& split = result_.splits[n];
    for (std::size_t i = 0; i < node.operands.size() && !node.op->is_free(); ++i) {
      const ValueId root = flow_.root(node.operands[i]);
      const auto producer = flow_.producer(root);
      if (!producer || flow_.node(*producer).op->is_free()) continue;
      const bool local = split ? split->factor == kPartial || arrives_sliced(n, i, *split)
                               : !result_.splits[*producer];
      Read& read = reads.emplace_back(Read{*producer, root, local});
      if (!local || !split || split->factor == kPartial) continue;
      read.halo = operand_halo(flow_, result_, n, i);
      read.unit = halo_unit(flow_, result_, n, i);
      result_.has_halos = result_.has_halos || read.halo != Halo{};
    }
    for (NodeIndex before = 0; before < n && node.op->after_writes; ++before) {
      if (flow_.node(before).op->writes > 0) reads.push_back({before, {}, !result_.splits[before]});
    }
    return reads;
  }

  const Dataflow& flow_;
  std::vector<std::optional<Sliced>> sliced_;  // by root value
  /// By seed. Inputs with one batch rank alike, or a small operand from the first would decide.
  std::vector<std::size_t> priorities_;
  Splitting result_;
  bool changed_ = false;
};

/// A dimension that grows with the batch, in the largest value that could be split and is not.
std::optional<Seed> largest_unsplit(const Dataflow& flow, const Splitting& splitting,
                                    const std::set<Symbol>& batches) {
  const auto grows = [&](const Size& size) {
    return std::ranges::any_of(size.symbols(),
                               [&](const Symbol& symbol) { return batches.contains(symbol); });
  };
  std::optional<Seed> best;
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    if (splitting.splits[n] || flow.node(n).op->is_free()) continue;
    for (const ValueId value : flow.node(n).results) {
      const Shape& shape = flow.graph().type(value).shape;
      for (int dim = 0; dim < std::ssize(shape); ++dim) {
        const Cut cut{dim, {1, shape[dim], 1}};
        if (grows(shape[dim]) && (!best || flow.bytes(value) > flow.bytes(best->value)) &&
            split_for(flow.factors(n), flow.result_factors(n, value), cut)) {
          best = {value, cut, shape[dim].text()};
        }
      }
    }
  }
  return best;
}

/// The rows that are picked from the batch's values or by them, where that is not split already.
/// Their number need not follow the batch's, as that of a graph's edges does not.
std::vector<Seed> unsplit_picks(const Dataflow& flow, const Splitting& splitting) {
  std::vector<bool> of_batch(flow.graph().types.size());
  for (const Seed& seed : batch_seeds(flow.graph())) of_batch[index(seed.value)] = true;
  std::vector<Seed> seeds;
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    const Node& node = flow.node(n);
    if (std::ranges::none_of(node.operands, [&](ValueId id) { return of_batch[index(id)]; }))
      continue;
    for (const ValueId result : node.results) of_batch[index(result)] = true;
    if (splitting.splits[n] || !(node.op->is(Builtin::take) || node.op->is(Builtin::gather)))
      continue;
    const Signature s(flow.graph(), node);
    const Cut cut{s.dim(), {1, s.out().shape[s.dim()], 1}};
    const auto split = split_for(flow.factors(n), flow.factors(n).results[0], cut);
    if (split && !flow.factors(n).factors[split->factor].window && is_floating(s.out().dtype) &&
        flow.hint(cut.part.extent) > 1) {
      seeds.push_back({node.results[0], cut, concat("the rows of ", label(node))});
    }
  }
  return seeds;
}

}  // namespace

Splitting propagate(const Dataflow& flow, const std::vector<Seed>& seeds) {
  return Propagation(flow, seeds).run();
}

Splitting propagate_batch(const Dataflow& flow, bool picks) {
  std::vector<Seed> seeds = batch_seeds(flow.graph());
  std::set<Symbol> batches;
  for (const Seed& seed : seeds) batches.merge(seed.cut.part.extent.symbols());
  Splitting splitting = propagate(flow, seeds);
  for (int i = 0; i < kMaxRestarts; ++i) {
    const auto seed = largest_unsplit(flow, splitting, batches);
    if (!seed) break;
    seeds.push_back(*seed);
    splitting = propagate(flow, seeds);
  }
  const std::vector<Seed> more = picks ? unsplit_picks(flow, splitting) : std::vector<Seed>();
  if (more.empty()) return splitting;
  seeds.insert(seeds.end(), more.begin(), more.end());
  return propagate(flow, seeds);
}

std::vector<Seed> batch_seeds(const Graph& graph) {
  std::vector<Seed> seeds;
  for (const Leaf& leaf : graph.leaves) {
    if (!leaf.batch_axis) continue;
    const Size& extent = graph.type(leaf.value).shape[*leaf.batch_axis];
    if (extent == 1) continue;
    const std::string name =
        extent.symbol() ? extent.text() : concat("axis ", *leaf.batch_axis, " of ", leaf.name);
    const Cut cut{*leaf.batch_axis, {1, extent, 1}};
    seeds.push_back({leaf.value, cut, name});
  }
  return seeds;
}

std::optional<Cut> cut_of(const Dataflow& flow, const Splitting& splitting, ValueId id) {
  const auto producer = flow.producer(id);
  if (!producer) return std::nullopt;
  const auto& split = splitting.splits[*producer];
  return split ? cut_by(flow.factors(*producer), flow.result_factors(*producer, id), *split)
               : std::nullopt;
}

}  // namespace koila
