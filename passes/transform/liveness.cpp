#include "passes/transform/liveness.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "compiler/ops/math.h"
#include "runtime/kernels/arithmetic.h"

namespace koila {
namespace {

/// Attention's dimensions, of which a query's and a key's position is the same one.
constexpr int kSampleDim = 0;
constexpr int kPositionDim = 3;
constexpr int kKeyDim = 4;
constexpr std::size_t kOutGradient = 5;
/// Beside a score above the first, one below the second has a weight of exactly 0.
constexpr double kOrdinaryScore = -1e20;
constexpr double kHiddenScore = -1e30;

/// Zero in their first operand makes these zero.
bool scales_first(Opcode opcode) {
  return opcode == Opcode::div ||
         (opcode >= Opcode::relu_backward && opcode <= Opcode::gelu_tanh_backward);
}

bool multiplies(Opcode opcode) { return opcode == Opcode::mul || opcode == Opcode::logical_and; }

bool takes_slices(const Node& node) {
  return node.op->is(Builtin::narrow) || node.op->is(Builtin::split);
}

/// Where the i-th result of a narrow or a split lies in its operand, or a cat's operand in its
/// result.
Interval interval_of(const Signature& s, std::size_t i) {
  const int dim = s.dim();
  if (s.node().op->is(Builtin::narrow))
    return {dim, s.get<Size>("start"), s.out().shape[dim], s.in(0).shape[dim]};
  const bool joins = s.node().op->is(Builtin::cat);
  const auto length = [&](std::size_t part) {
    return (joins ? s.in(part) : s.out(part)).shape[dim];
  };
  Size start;
  for (std::size_t part = 0; part < i; ++part) start = start + length(part);
  return {dim, start, length(i), (joins ? s.out() : s.in(0)).shape[dim]};
}

/// Slices of the last dimension, which are common, choose among features and not among rows.
bool is_of_rows(const Signature& s) { return s.dim() + 1 < s.rank(); }

std::size_t first_mask_of(const Node& node) {
  return node.op->is(Builtin::attention) ? 3 : kOutGradient + 1;
}

}  // namespace

Liveness::Liveness(const Graph& graph, const std::vector<Node>& nodes, RowMasks& masks,
                   std::function<Expr(ValueId)> early)
    : graph_(graph),
      nodes_(nodes),
      masks_(masks),
      early_(std::move(early)),
      hints_(hints_of(graph)),
      producers_(graph.types.size()),
      origins_(graph.types.size(), Origin::late) {
  for (const Leaf& leaf : graph.leaves) {
    if (leaf.role == Role::input) origins_[index(leaf.value)] = Origin::inputs;
    if (leaf.role == Role::constant || leaf.role == Role::state)
      origins_[index(leaf.value)] = Origin::constants;
  }
  for (const Node& node : nodes) {
    const Operator& op = *node.op;
    const bool late = op.flops || op.has_effect() || op.per_chunk || op.is(Builtin::opaque);
    Origin origin = late ? Origin::late : Origin::constants;
    for (const ValueId id : node.operands) origin = std::max(origin, origins_[index(id)]);
    for (const ValueId id : node.results) {
      origins_[index(id)] = origin;
      producers_[index(id)] = &node;
    }
    factors_.push_back(factors_of(graph, node));
  }
}

void Liveness::analyse() {
  nonzero_.assign(origins_.size(), MaskFormula::all());
  read_.assign(origins_.size(), {});
  finite_.assign(origins_.size(), false);
  cleared_.assign(origins_.size(), std::nullopt);
  skips_.assign(nodes_.size(), {});
  reaches_.clear();

  for (const Leaf& leaf : graph_.leaves) nonzero_[index(leaf.value)] = where_is(leaf.value, true);
  for (std::size_t n = 0; n < nodes_.size(); ++n) {
    for (std::size_t i = 0; i < nodes_[n].results.size(); ++i) {
      const ValueId id = nodes_[n].results[i];
      const MaskFormula nonzero = nonzero_of(n, i);
      nonzero_[index(id)] = nonzero.is_all() ? where_is(id, true) : nonzero;
    }
  }
  for (const auto* named : {&graph_.outputs, &graph_.updates}) {
    for (const Named& entry : *named) require(entry.value, MaskFormula::all());
  }
  for (std::size_t n = nodes_.size(); n-- > 0;) {
    for (const ValueId id : nodes_[n].results) {
      if (finite_[index(id)]) cleared_[index(id)] = read(id);
    }
    read_operands(n);
  }
}

const Node* Liveness::producer(ValueId id) const { return producers_[index(id)]; }

Port Liveness::operand(std::size_t n, std::size_t i) const {
  return {&factors_[n].operands[i], &shape(nodes_[n].operands[i])};
}

Port Liveness::result(std::size_t n, std::size_t i) const {
  return {&factors_[n].results[i], &shape(nodes_[n].results[i])};
}

// Sources of masks.

MaskFormula Liveness::where_is(ValueId id, bool truth) {
  if (origins_[index(id)] != Origin::inputs) return MaskFormula::all();
  return masks_.of({concat(truth ? "true " : "false ", index(id)), shape(id), [this, id, truth] {
                      const Expr x = cast(early_(id), DType::boolean);
                      return truth ? x : pointwise("logical_not", {x});
                    }});
}

/// The rows of its table that a take or a gather reads, or that their transposes write.
MaskFormula Liveness::picked(const Node& node) {
  const Signature s(graph_, node);
  const bool has_taps = node.op->is(Builtin::take) || node.op->is(Builtin::put);
  ValueId places = node.operands[1];
  if (!is_early(places) || !is_of_rows(s) || (has_taps && s.arity() != 2))
    return MaskFormula::all();
  const auto strip = [&](Builtin view) {
    while (producer(places) != nullptr && producer(places)->op->is(view))
      places = producer(places)->operands[0];
  };
  Shape distinct(s.rank(), 1);  // the index, without its repeats
  if (has_taps) {
    distinct[s.dim()] = shape(places)[0];
  } else {
    strip(Builtin::expand);
    std::ranges::copy_backward(shape(places), distinct.end());
  }
  strip(Builtin::reshape);
  Shape table = distinct;
  table[s.dim()] = (node.op->is(Builtin::put) ? s.out() : s.in(0)).shape[s.dim()];
  if (table.back() != 1 || distinct[s.dim()].evaluate(hints_) >= table[s.dim()].evaluate(hints_))
    return MaskFormula::all();
  const auto make = [=, this, dim = s.dim()] {
    const Expr chosen = reshape(early_(places), distinct);
    const Expr none = full(*chosen.builder, table, DType::i64, 0.0);
    const Expr ones = full(*chosen.builder, distinct, DType::i64, 1.0);
    return cast(scatter_add(none, dim, chosen, ones), DType::boolean);
  };
  return masks_.of({concat("picked ", index(places), " ", distinct, table), table, make,
                    std::nullopt, /*positional=*/true});
}

/// For each sample, the places along `dim` that a bias leaves a weight in some row of a softmax.
/// The lowest finite number hides a place only if the bias is `alone`, and no row has just those.
/// Unless the softmax is `safe`, a row that is all hidden is NaN, so its sample hides nothing.
MaskFormula Liveness::unmasked(const std::string& key, const Shape& scores, int dim, bool alone,
                               bool safe, const std::function<Expr()>& bias) {
  Shape kept = scores;
  Dims others;
  for (int d = 1; d < std::ssize(scores); ++d) {
    if (d == dim) continue;
    others.push_back(d);
    kept[d] = 1;
  }
  if (dim == 0 || scores[dim] == 1) return MaskFormula::all();
  const auto make = [=] {
    const Expr x = reshape(widened(bias()), scores);
    const Expr highest = amax(x, others);
    Expr hidden = eq(highest, scalar_like(x, -HUGE_VAL));
    const Expr weakest_row = amin(amax(x, {dim}), others);
    if (!safe)
      hidden = pointwise("logical_and", {hidden, lt(scalar_like(x, -HUGE_VAL), weakest_row)});
    if (alone) {
      const Expr ordinary = lt(scalar_like(x, kOrdinaryScore), weakest_row);
      const Expr low = lt(highest, scalar_like(x, kHiddenScore));
      hidden = pointwise("logical_or", {hidden, pointwise("logical_and", {ordinary, low})});
    }
    return pointwise("logical_not", {hidden});
  };
  return masks_.of({concat("unmasked ", key, " ", dim, " ", alone, safe, " ", kept), kept, make});
}

/// True for a product that is at most scaled, and so has no other mask in it.
bool Liveness::is_plain_score(ValueId id) const {
  const Node* node = producer(id);
  while (node != nullptr && !node->op->is(Builtin::matmul)) {
    const bool scales = (node->op->opcode == Opcode::mul || node->op->opcode == Opcode::div) &&
                        shape(node->operands[1]).empty();
    if (!scales && !node->op->view && !node->op->is(Builtin::cast)) return false;
    node = producer(node->operands[0]);
  }
  return node != nullptr && node->operands.size() == 2;
}

MaskFormula Liveness::softmax_sees(const Node& node) {
  const Node* masking = producer(node.operands[0]);
  const auto opcode = masking != nullptr ? masking->op->opcode : std::nullopt;
  const auto hides = [&](ValueId scores, ValueId mask, const std::string& key,
                         const std::function<Expr()>& bias) {
    if (origins_[index(mask)] != Origin::inputs) return MaskFormula::all();
    Shape own = shape(mask);
    own.insert(own.begin(), shape(node.operands[0]).size() - own.size(), 1);
    return unmasked(concat(index(mask), key), own, Signature(graph_, node).dim(),
                    is_plain_score(scores), Signature(graph_, node).flag("zero_masked"), bias);
  };
  for (std::size_t i = 0; opcode == Opcode::add && i < 2; ++i) {
    const ValueId bias = masking->operands[i];
    if (is_early(bias))
      return hides(masking->operands[1 - i], bias, "", [this, bias] { return early_(bias); });
  }
  for (std::size_t i = 1; opcode == Opcode::where && i <= 2; ++i) {
    const ValueId condition = masking->operands[0];
    const ValueId fill = masking->operands[i];
    if (!is_early(fill) || !shape(fill).empty()) continue;
    return hides(masking->operands[3 - i], condition, concat(" ", index(fill), " ", i), [=, this] {
      const Expr low = early_(fill);
      const Expr zero = scalar_like(low, 0.0);
      return where(early_(condition), i == 1 ? low : zero, i == 1 ? zero : low);
    });
  }
  return MaskFormula::all();
}

/// In self-attention, the keys of one layer are the queries of the one below. So that all layers
/// share a mask, it holds what its own members see too: all the keys, in a sample where that would
/// take more than one round, as with a sliding window.
MaskFormula Liveness::within_limit(ValueId keys, ValueId bounds, const MaskFormula& queries) {
  const bool by_query = shape(bounds)[kPositionDim] != 1;
  const MaskFormula asking = by_query ? masks_.without_tilings(queries) : MaskFormula::all();
  if (!is_early(keys) || !is_early(bounds) || (by_query && !masks_.varies(asking, kPositionDim)))
    return MaskFormula::all();
  const Size length = shape(keys)[kKeyDim];
  const bool closed = shape(bounds)[kPositionDim] == length;
  for (const Reach& reach : reaches_) {
    if (reach.keys == keys && reach.bounds == bounds &&
        asking.is_within(closed ? reach.queries | reach.seen : reach.queries)) {
      return reach.seen;
    }
  }
  const auto make = [=, this] {
    const Expr key = transpose(early_(keys), kPositionDim, kKeyDim);
    const Expr bound = early_(bounds);
    const auto highest = [&](Expr among) {
      return amax(where(among, bound, scalar_like(bound, -0x1p62)), {kPositionDim});
    };
    if (!by_query) return le(key, bound);
    const Expr first = highest(masks_.compute(asking, kKeyDim + 1));
    const Expr seen = le(key, first);
    return closed ? pointwise("logical_or", {seen, lt(first, highest(seen))}) : seen;
  };
  Size samples = shape(keys)[kSampleDim] != 1 ? shape(keys)[kSampleDim] : shape(bounds)[kSampleDim];
  if (samples == 1) samples = masks_.length(asking, kSampleDim);
  const MaskFormula seen =
      masks_.of({concat("seen ", index(keys), " ", index(bounds), " ", asking.text()),
                 {samples, 1, 1, length, 1},
                 make,
                 asking});
  reaches_.push_back({keys, bounds, asking, seen});
  return seen;
}

MaskFormula Liveness::seen_keys(const Node& node, const MaskFormula& queries) {
  MaskFormula seen = masks_.along(queries, {kSampleDim});
  const auto is_limit = [&](ValueId id) { return graph_.type(id).dtype == DType::i64; };
  for (std::size_t i = first_mask_of(node); i < node.operands.size(); ++i) {
    const ValueId id = node.operands[i];
    if (is_limit(id)) {
      const ValueId bounds = node.operands[++i];
      seen = seen & within_limit(id, bounds, queries);
    } else if (is_floating(graph_.type(id).dtype) && origins_[index(id)] == Origin::inputs) {
      Shape turned = shape(id);
      std::swap(turned[kPositionDim], turned[kKeyDim]);
      seen = seen & unmasked(concat(index(id), " turned"), turned, kPositionDim,
                             !is_limit(node.operands.back()),
                             /*safe=*/true,
                             [this, id] { return transpose(early_(id), kPositionDim, kKeyDim); });
    }
  }
  return seen;
}

// Forwards: where a value may be other than zero.

MaskFormula Liveness::nonzero_pointwise(std::size_t n) {
  const Node& node = nodes_[n];
  const auto spread = [&](std::size_t i, const MaskFormula& mask) {
    return masks_.across(mask, factors_[n], operand(n, i), result(n));
  };
  const auto of = [&](std::size_t i) { return spread(i, nonzero_[index(node.operands[i])]); };
  const Opcode opcode = *node.op->opcode;
  if (opcode == Opcode::div && !of(1).is_all()) return MaskFormula::all();  // 0 / 0 is NaN
  if (scales_first(opcode) || (node.operands.size() == 1 && compute<double>(opcode, 0) == 0))
    return of(0);
  if (multiplies(opcode)) return of(0) & of(1);
  if (opcode == Opcode::add || opcode == Opcode::sub) return of(0) | of(1);
  if (opcode != Opcode::where) return MaskFormula::all();
  if (of(2).is_none()) return of(0) & of(1);
  if (of(1).is_none()) return spread(0, where_is(node.operands[0], false)) & of(2);
  return of(1) | of(2);
}

MaskFormula Liveness::nonzero_of(std::size_t n, std::size_t i) {
  const Node& node = nodes_[n];
  const Operator& op = *node.op;
  const Signature s(graph_, node);
  const auto own = [&](std::size_t at) -> const MaskFormula& {
    return nonzero_[index(node.operands[at])];
  };
  const auto of = [&](std::size_t at) {
    return masks_.across(own(at), factors_[n], operand(n, at), result(n, i));
  };
  if (op.opcode) return nonzero_pointwise(n);
  if (takes_slices(node)) return masks_.sliced(own(0), interval_of(s, i));
  if (op.view || op.is(Builtin::cast) || op.is(Builtin::take) || op.is(Builtin::gather) ||
      (op.is(Builtin::reduce) && op.combiner == Sink::sum)) {
    return of(0);
  }
  if (op.is(Builtin::full)) {
    const Scalar value = literal_of(node);
    return value == Scalar(0.0) || value == Scalar(Size(0)) ? MaskFormula() : MaskFormula::all();
  }
  if (op.is(Builtin::put)) return of(0) & picked(node);
  if (op.is(Builtin::scatter_add)) return of(0) | (of(2) & picked(node));
  if (op.is(Builtin::matmul) && s.arity() == 2) return of(0) & of(1);
  if (op.is(Builtin::softmax)) return skips_[n].mask = softmax_sees(node);
  if (op.is(Builtin::attention_grad)) {
    const MaskFormula queries = masks_.along(own(kOutGradient), {kSampleDim, kPositionDim});
    const std::int64_t by = s.integers("of").at(i);
    return by == 1 || by == 2 ? seen_keys(node, queries) : queries;
  }
  if (!op.is(Builtin::cat)) return MaskFormula::all();
  const bool pads = is_of_rows(s) && std::ranges::any_of(node.operands, [&](ValueId id) {
                      return nonzero_[index(id)].is_none();
                    });
  MaskFormula any;
  for (std::size_t part = 0; part < s.arity(); ++part)
    any = any | masks_.padded(own(part), interval_of(s, part), pads);
  return any;
}

// Backwards: where a value is read.

void Liveness::require(ValueId id, const MaskFormula& mask) {
  read_[index(id)] = read_[index(id)] | mask;
}

/// The rest is multiplied by zero, so it must not be NaN.
void Liveness::require_finite(ValueId id, const MaskFormula& mask) {
  require(id, mask);
  while (producer(id) != nullptr && producer(id)->op->view) id = producer(id)->operands[0];
  finite_[index(id)] = true;
}

void Liveness::read_pointwise(std::size_t n) {
  const Node& node = nodes_[n];
  const ValueId y = node.results[0];
  const Opcode opcode = *node.op->opcode;
  MaskFormula wanted = read(y);
  if ((multiplies(opcode) || scales_first(opcode)) && !wanted.is_within(nonzero_[index(y)]))
    cleared_[index(y)] = wanted = wanted & nonzero_[index(y)];
  for (std::size_t i = 0; i < node.operands.size(); ++i) {
    const ValueId x = node.operands[i];
    MaskFormula own = wanted;
    if (opcode == Opcode::where && i > 0) {
      const ValueId condition = node.operands[0];
      const MaskFormula chosen = i == 1 ? nonzero_[index(condition)] : where_is(condition, false);
      own = own & masks_.across(chosen, factors_[n], operand(n, 0), result(n));
    }
    require(x, safe_filler(node, i, graph_.type(x).dtype)
                   ? MaskFormula::all()
                   : masks_.across(own, factors_[n], result(n), operand(n, i)));
  }
}

void Liveness::read_product(std::size_t n) {
  const Node& node = nodes_[n];
  const ValueId a = node.operands[0];
  const ValueId b = node.operands[1];
  const ValueId y = node.results[0];
  const auto across = [&](const MaskFormula& mask, Port from, Port to) {
    return masks_.across(mask, factors_[n], from, to);
  };
  if (node.operands.size() == 3) require(node.operands[2], MaskFormula::all());
  if (shape(y).size() > 2) {  // the kernel takes no mask
    for (std::size_t i = 0; i < 2; ++i) {
      const MaskFormula wanted = across(read(y), result(n), operand(n, i));
      const MaskFormula partner =
          across(nonzero_[index(node.operands[1 - i])], operand(n, 1 - i), operand(n, i));
      if (wanted.is_within(partner)) {
        require(node.operands[i], wanted);
      } else {
        require_finite(node.operands[i], wanted & partner);
      }
    }
    return;
  }
  Skip& skip = skips_[n];
  skip.mask = masks_.without_tilings(masks_.along(read(y) & nonzero_[index(y)], {0}));
  if (skip.mask.is_all() && node.operands.size() == 2) {
    const MaskFormula terms =
        across(nonzero_[index(a)], operand(n, 0), operand(n, 1)) & nonzero_[index(b)];
    skip = {masks_.without_tilings(masks_.along(terms, {0})), true};
  }
  require(a, skip.summed ? across(skip.mask, operand(n, 1), operand(n, 0)) : skip.mask);
  require(b, skip.summed ? skip.mask : MaskFormula::all());
}

void Liveness::read_attention(std::size_t n) {
  const Node& node = nodes_[n];
  const bool forward = node.op->is(Builtin::attention);
  const MaskFormula queries = skips_[n].mask =
      masks_.along(forward ? read(node.results[0]) | read(node.results[1])
                           : nonzero_[index(node.operands[kOutGradient])],
                   {kSampleDim, kPositionDim});
  const MaskFormula keys = seen_keys(node, queries);
  for (std::size_t i = 0; i < node.operands.size(); ++i) {
    if (i >= first_mask_of(node)) {
      require(node.operands[i], MaskFormula::all());
    } else if (i == 3 || i == 4) {  // attention's own results, which its kernels can always take
      require(node.operands[i], queries);
    } else {
      require_finite(node.operands[i], i == 1 || i == 2 ? keys : queries);
    }
  }
}

void Liveness::read_operands(std::size_t n) {
  const Node& node = nodes_[n];
  const Operator& op = *node.op;
  const Signature s(graph_, node);
  if (op.has_effect() || op.per_chunk || op.is(Builtin::opaque)) {
    for (const ValueId id : node.operands) require(id, MaskFormula::all());
    return;
  }
  if (is_early(node.results[0])) return;  // nothing below it is skipped
  if (op.opcode) return read_pointwise(n);
  if (op.is(Builtin::matmul)) return read_product(n);
  if (op.is(Builtin::attention) || op.is(Builtin::attention_grad)) return read_attention(n);

  // Any other operator may check its integers, as indices or lengths.
  const bool checks = !op.view && !op.is(Builtin::cast) && !op.is(Builtin::reduce);
  for (std::size_t r = 0; r < node.results.size(); ++r) {
    const MaskFormula wanted = read(node.results[r]);
    for (std::size_t i = 0; i < s.arity(); ++i) {
      MaskFormula own = MaskFormula::all();
      if (takes_slices(node)) {
        own = masks_.padded(wanted, interval_of(s, r), is_of_rows(s));
      } else if (op.is(Builtin::cat)) {
        own = masks_.sliced(wanted, interval_of(s, i));
      } else if (!checks || is_floating(s.in(i).dtype)) {
        own = masks_.across(wanted, factors_[n], result(n, r), operand(n, i));
      }
      if ((op.is(Builtin::take) || op.is(Builtin::gather)) && i == 0) own = own & picked(node);
      require(node.operands[i], own & skips_[n].mask);
    }
  }
}

}  // namespace koila
