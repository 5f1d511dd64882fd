#include "passes/schedule/emit.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "compiler/ir/operator.h"
#include "compiler/ops/effects.h"
#include "compiler/ops/math.h"
#include "passes/schedule/halos.h"
#include "passes/schedule/slicer.h"

namespace koila {
namespace {

std::vector<ValueId> clone_or_decompose(Builder& builder, Node node,
                                        std::vector<ValueId> operands) {
  if (!node.op->decompose) return builder.clone(node, std::move(operands));
  node.operands = std::move(operands);
  std::vector<Expr> values;
  values.reserve(node.operands.size());
  for (const ValueId operand : node.operands) values.push_back(builder[operand]);
  builder.set_source(node);
  return {node.op->decompose(Signature(builder.graph(), node), builder, values).id};
}

/// A graph under construction that mirrors values of the source graph. Views and literals are made
/// where they are first needed, and sunk values for each reader.
class Scope {
 public:
  using Outside = std::function<Expr(ValueId root)>;

  Scope(const Residency& residency, Graph graph, Outside outside)
      : flow_(residency.flow()),
        splitting_(residency.splitting()),
        graph_(std::move(graph)),
        outside_(std::move(outside)) {}

  Builder& builder() { return builder_; }
  Graph take() { return std::move(graph_); }

  void next_reader() { sunk_.clear(); }

  Expr whole(ValueId id) {
    const auto producer = flow_.producer(id);
    if (producer && splitting_.is_sunk(*producer)) return sunk_value(flow_.node(*producer), id);
    if (!producer || !flow_.node(*producer).op->is_free()) return outside_(id);
    const Node& node = flow_.node(*producer);
    std::vector<ValueId> operands;
    if (!node.operands.empty()) operands.push_back(whole(node.operands[0]).id);
    return free_node(*producer, id, operands, std::nullopt);
  }

  /// A view or literal, once for each operand and shape.
  Expr free_node(NodeIndex n, ValueId id, const std::vector<ValueId>& operands,
                 const std::optional<Shape>& shape) {
    auto& made = free_[{n, operands}];
    auto found = std::ranges::find(made, shape, &Made::shape);
    if (found == made.end()) {
      const Node node = shape ? for_chunk({flow_.graph(), flow_.node(n)}, graph_, operands, *shape)
                              : flow_.node(n);
      found = made.insert(made.end(), {shape, builder_.clone(node, operands)});
    }
    const auto& results = flow_.node(n).results;
    return builder_[found->results[std::ranges::find(results, id) - results.begin()]];
  }

 private:
  struct Made {
    std::optional<Shape> shape;
    std::vector<ValueId> results;
  };

  Expr sunk_value(const Node& node, ValueId id) {
    if (!sunk_.contains(id)) {
      std::vector<ValueId> operands;
      operands.reserve(node.operands.size());
      for (const ValueId operand : node.operands) operands.push_back(whole(operand).id);
      const std::vector<ValueId> results = clone_or_decompose(builder_, node, operands);
      for (std::size_t i = 0; i < results.size(); ++i) sunk_[node.results[i]] = results[i];
    }
    return builder_[sunk_.at(id)];
  }

  const Dataflow& flow_;
  const Splitting& splitting_;
  std::map<ValueId, ValueId> sunk_;  // for the current reader
  Graph graph_;
  Builder builder_{graph_};
  Outside outside_;
  std::map<std::pair<NodeIndex, std::vector<ValueId>>, std::vector<Made>> free_;
};

using Wholes = std::vector<ValueId>;  // for each source value, its latest whole copy

Expr make_empty(Builder& builder, const Type& type, const std::string& reason,
                bool spilled = false) {
  return builder.node(
      "koila::empty", {},
      {{"shape", type.shape}, {"dtype", type.dtype}, {"reason", reason}, {"spilled", spilled}});
}

double identity_of(Sink combiner, DType dtype) {
  if (combiner == Sink::sum) return 0;
  if (dtype == DType::boolean) return combiner == Sink::max ? 0 : 1;
  double most = HUGE_VAL;
  if (!is_floating(dtype) && dtype != DType::i64) {
    most = dtype == DType::u8 ? 255
                              : std::ldexp(1, (8 * static_cast<int>(element_bytes(dtype))) - 1) - 1;
  }
  if (combiner == Sink::min) return most;
  return dtype == DType::u8 ? 0 : -most - 1;
}

class SweepEmitter {
 public:
  SweepEmitter(const Residency& residency, std::size_t region, int depth, Graph body,
               Builder& outer, Wholes& wholes)
      : residency_(residency),
        flow_(residency.flow()),
        region_(region),
        slicer_(depth, residency.splitting().grain),
        outer_(outer),
        wholes_(wholes),
        body_(residency, std::move(body), [this](ValueId root) { return operand_leaf(root); }) {}

  void run(const BodyPlanner& plan_body) {
    const Region& region = residency_.regions()[region_];
    halos_ = halos_of(residency_.splitting(), region.nodes);
    for (const NodeIndex n : region.nodes) {
      if (const auto& split = residency_.splitting().splits[n]) emit_node(n, *split);
    }
    const Node sweep{&find_operator("koila::sweep"),
                     {},
                     {},
                     {{"extent", region.extent.value_or(0)},
                      {"index", region.index},
                      {"barrier", region.barrier}},
                     "",
                     std::make_shared<const Graph>(plan_body(body_.take(), region_))};
    outer_.clone(sweep, operands_);
    for (const auto& [value, total] : kept_) {
      wholes_[index(value)] = cast(total, flow_.graph().type(value).dtype).id;
    }
  }

 private:
  struct Chunk {
    Cut cut;
    Halo halo;
    Expr value;
  };

  /// The body's planner can sink only what it knows to be made of weights.
  Expr operand_leaf(ValueId root) {
    const std::vector<bool>& fixed = residency_.splitting().fixed;
    const bool is_fixed = !fixed.empty() && fixed[index(root)];
    return leaf(wholes_[index(root)], is_fixed ? Role::constant : Role::input);
  }

  Expr leaf(ValueId outer, Role role = Role::input) {
    const auto [place, added] = leaves_.try_emplace(outer);
    if (added) {
      operands_.push_back(outer);
      place->second = body_.builder().leaf(role, "", outer_.graph().type(outer));
    }
    return place->second;
  }

  [[nodiscard]] const Size& size_of(ValueId id, const Cut& cut) const {
    return flow_.graph().type(id).shape[cut.dim];
  }

  Expr chunk(ValueId id, const std::optional<Cut>& cut, const Halo& halo) {
    if (!cut) return body_.whole(id);
    auto& made = chunks_[id];
    const auto covers = [&](const Chunk& one) {
      return one.cut == *cut && one.halo.before >= halo.before && one.halo.after >= halo.after;
    };
    if (const auto found = std::ranges::find_if(made, covers); found != made.end()) {
      return slicer_.trim(found->value, *cut, found->halo, halo);
    }

    const auto view = flow_.producer(id);
    const auto split = view && flow_.node(*view).op->is_free()
                           ? split_for(flow_.factors(*view), flow_.result_factors(*view, id), *cut)
                           : std::nullopt;
    if (!split)
      return made.emplace_back(Chunk{*cut, halo, slicer_.read(body_.whole(id), *cut, halo)}).value;
    const Factors& factors = flow_.factors(*view);
    const std::int64_t grain = residency_.splitting().grain;
    const Halo wide = rounded_up(halo, grain / pieces_of(split->part, grain));
    std::vector<ValueId> operands;
    for (const ValueId operand : flow_.node(*view).operands) {
      operands.push_back(chunk(operand, cut_by(factors, factors.operands[0], *split), wide).id);
    }
    const Shape shape = slicer_.shape(flow_.graph().type(id).shape, cut, wide);
    made.push_back({*cut, wide, body_.free_node(*view, id, operands, shape)});
    return slicer_.trim(made.back().value, *cut, wide, halo);
  }

  Expr operand(NodeIndex n, std::size_t i, const Split& split) {
    const Node& node = flow_.node(n);
    const ValueId id = node.operands[i];
    const auto cut = cut_by(flow_.factors(n), flow_.factors(n).operands[i], split);
    if (!cut) return partials_.contains(id) ? partials_[id] : body_.whole(id);
    if (i < node.op->writes) return slicer_.target(body_.whole(id), *cut);
    const Halo halo = halos_[n] + operand_halo(flow_, residency_.splitting(), n, i);
    const Expr value = chunk(id, cut, halo);
    const Size& size = size_of(id, *cut);
    if (node.op->writes > 0) return slicer_.like_target(value, *cut, size);
    const Factor& factor = flow_.factors(n).factors[split.factor];
    if (!factor.window) {
      if (factor.kind == Factor::Kind::reduce) return slicer_.owned(value, *cut, size);
      const auto safe = safe_filler(node, i, value.dtype());
      const bool crosses = halo != Halo{} || overruns(cut->part, size);
      return crosses && safe ? slicer_.masked(value, *cut, halo, size, *safe) : value;
    }
    const bool crosses = halo != halos_[n] || overruns(cut->part, size);
    return crosses && factor.border ? slicer_.masked(value, *cut, halo, size, *factor.border)
                                    : value;
  }

  std::vector<Expr> run_on_chunk(NodeIndex n, const Split& split,
                                 const std::vector<Expr>& operands) {
    const Signature signature(flow_.graph(), flow_.node(n));
    const Halo own = halos_[n];
    if (const Factor* factor = window_factor(flow_, residency_.splitting(), n)) {
      return signature.node().op->tile(signature,
                                       {factor->window.value(), slicer_.start(split.part, own),
                                        slicer_.length(split.part, own), operands});
    }
    std::vector<ValueId> ids(operands.size());
    std::ranges::transform(operands, ids.begin(), &Expr::id);
    Shape shape;
    if (const auto& made = signature.node().results; !made.empty())
      shape =
          slicer_.shape(signature.out().shape, cut_of(flow_, residency_.splitting(), made[0]), own);
    const Node node = for_chunk(signature, body_.builder().graph(), ids, shape);
    std::vector<Expr> results;
    for (const ValueId result : node.op->indivisible
                                    ? body_.builder().clone(node, ids)
                                    : clone_or_decompose(body_.builder(), node, ids))
      results.push_back(body_.builder()[result]);
    return results;
  }

  void emit_node(NodeIndex n, const Split& split) {
    const Node& source = flow_.node(n);
    body_.next_reader();
    body_.builder().set_source(source);
    outer_.set_source(source);
    std::vector<Expr> operands;
    operands.reserve(source.operands.size());
    for (std::size_t i = 0; i < source.operands.size(); ++i)
      operands.push_back(operand(n, i, split));
    const std::vector<Expr> results = run_on_chunk(n, split, operands);
    if (!results.empty() && !cut_of(flow_, residency_.splitting(), source.results[0])) {
      merge(n, results, split);
      return;
    }
    for (std::size_t i = 0; i < results.size(); ++i) keep(n, source.results[i], results[i]);
  }

  [[nodiscard]] bool is_kept(ValueId id) const {
    return residency_.source(id, region_, true).last > region_;
  }

  void keep(NodeIndex n, ValueId id, Expr result) {
    const auto cut = cut_of(flow_, residency_.splitting(), id);
    if (!cut) return;
    chunks_[id].push_back({*cut, halos_[n], result});
    if (!is_kept(id)) return;
    const Type& type = flow_.graph().type(id);
    const auto& waiting = residency_.regions()[residency_.source(id, region_, true).last].barrier;
    const Expr whole = make_empty(
        outer_, type, concat(type.shape, " is kept whole", waiting.empty() ? "" : ": ", waiting),
        residency_.is_spilled(n));
    store(slicer_.target(leaf(whole.id), *cut),
          slicer_.like_target(chunk(id, cut, {}), *cut, size_of(id, *cut)), Sink::assign);
    kept_.emplace_back(id, whole);
  }

  void merge(NodeIndex n, const std::vector<Expr>& parts, const Split& split) {
    const Node& source = flow_.node(n);
    if (std::ranges::none_of(source.results, [&](ValueId id) { return is_kept(id); })) {
      partials_[source.results[0]] = parts[0];  // its store takes it as it is
      return;
    }
    const Size& size = flow_.factors(n).factors[split.factor].size;
    Merge merging{
        {}, parts, slicer_.owned_start(split.part, size), slicer_.owned_length(split.part, size)};
    for (const ValueId id : source.results) {
      Type type = flow_.graph().type(id);
      if (source.op->combiner == Sink::sum || source.op->merges_wide)
        type.dtype = accumulator_type(type.dtype);
      const Expr total =
          make_empty(outer_, type, concat(type.shape, " is a total over all chunks"));
      kept_.emplace_back(id, total);
      merging.totals.push_back(leaf(total.id));
      // This use before the sweep also keeps a total alive from chunk to chunk when nothing reads
      // it.
      const auto combiner = source.op->combiner;
      store(total,
            full(outer_, type.shape, type.dtype,
                 identity_of(combiner.value_or(Sink::sum), type.dtype)),
            Sink::assign);
      if (combiner) store(merging.totals[0], parts[0], *combiner);
    }
    if (!source.op->combiner) source.op->merge(Signature(flow_.graph(), source), merging);
  }

  const Residency& residency_;
  const Dataflow& flow_;
  std::size_t region_;
  Slicer slicer_;
  Builder& outer_;
  Wholes& wholes_;
  Scope body_;
  std::vector<ValueId> operands_;
  std::map<ValueId, Expr> leaves_;  // by outer value
  std::unordered_map<NodeIndex, Halo> halos_;
  std::map<ValueId, std::vector<Chunk>> chunks_;
  std::map<ValueId, Expr> partials_;
  std::vector<std::pair<ValueId, Expr>> kept_;
};

}  // namespace

Graph emit(const Residency& residency, int depth, std::int64_t chunk,
           const BodyPlanner& plan_body) {
  const Dataflow& flow = residency.flow();
  const Graph& source = flow.graph();
  Wholes wholes(source.types.size());
  Graph head{.hints = source.hints, .guards = source.guards};
  for (const Leaf& leaf : source.leaves)
    wholes[index(leaf.value)] = Builder(head).leaf(leaf, source.type(leaf.value)).id;
  Scope scope(residency, std::move(head),
              [&](ValueId root) { return scope.builder()[wholes[index(root)]]; });

  for (std::size_t s = 0; s < residency.regions().size(); ++s) {
    const Region& region = residency.regions()[s];
    if (region.extent && !region.nodes.empty()) {
      Graph body{.hints = source.hints};
      body.hints[start_symbol(depth).name()] = 0;
      body.hints[length_symbol(depth).name()] = std::min(chunk, flow.hint(*region.extent));
      SweepEmitter(residency, s, depth, std::move(body), scope.builder(), wholes).run(plan_body);
      continue;
    }
    for (const NodeIndex n : region.nodes) {
      const Node& node = flow.node(n);
      scope.next_reader();
      std::vector<ValueId> operands;
      operands.reserve(node.operands.size());
      for (const ValueId operand : node.operands) operands.push_back(scope.whole(operand).id);
      const std::vector<ValueId> results = clone_or_decompose(scope.builder(), node, operands);
      for (std::size_t i = 0; i < results.size(); ++i) wholes[index(node.results[i])] = results[i];
    }
  }
  return scope.take();
}

}  // namespace koila
