#include "passes/transform/attention_masks.h"

#include <algorithm>
#include <cmath>

#include "compiler/ops/math.h"

namespace koila {
namespace {

/// The most values that are looked into for one mask, which may read each many times.
constexpr int kMostVisits = 256;

bool is_integer(Expr x) { return !is_floating(x.dtype()); }
bool same_for_all_queries(Expr x) { return size_from_end(x, -2) == 1; }
bool same_for_all_keys(Expr x) { return size_from_end(x, -1) == 1; }

/// An integer that is the sum of a term for the key and a term for the query.
struct LinearTerms {
  Expr keys;
  Expr queries;
};

class Reader {
 public:
  explicit Reader(Rewriter& r) : r_(r) {}

  Masks holding(Expr x, bool wanted) {
    if (const auto number = r_.number(x); number && (*number != 0) == wanted) return {};
    const auto condition = [&] {
      const Expr truth = cast(x, DType::boolean);
      return wanted ? truth : pointwise("logical_not", {truth});
    };
    if (same_for_all_queries(x) || same_for_all_keys(x)) {
      const Expr seen = cast(condition(), DType::i64);
      const Expr one = scalar_like(seen, 1.0);
      return {{same_for_all_queries(x) ? Limit{-seen, -one} : Limit{one, seen}}};
    }
    const Masks found = open_condition(x, wanted).value_or(Masks{});
    return found.limits.empty() ? Masks{.conditions = {condition()}} : found;
  }

  Masks adding(Expr x) {
    if (r_.number(x) == 0) return {};
    const Masks found = open_bias(x).value_or(Masks{});
    return found.limits.empty() ? Masks{.biases = {x}} : found;
  }

 private:
  std::optional<Node> producer(Expr x) {
    return ++visits_ <= kMostVisits ? r_.producer(x) : std::nullopt;
  }

  /// True for the views that `through` can put on a part of a mask.
  bool is_plain_view(const Node& node) {
    const Builtin op = node.op->builtin;
    return op == Builtin::expand || op == Builtin::narrow ||
           (op == Builtin::reshape && keeps_matrices(r_, node));
  }

  Expr through(const Node& view, Expr part) {
    const Expr whole = r_.operand(view, 0);
    if (view.op->is(Builtin::reshape))
      return regroup_leading(part, leading(whole), leading(r_.result(view)));
    if (view.op->is(Builtin::expand)) return part;
    const Signature signature = r_.signature(view);
    const int dim = signature.dim() - whole.rank();
    if (size_from_end(part, dim) == 1) return part;
    return narrow(part, dim, signature.get<Size>("start"), signature.get<Size>("length"));
  }

  Masks through(const Node& view, Masks masks) {
    for (Limit& limit : masks.limits)
      limit = {through(view, limit.keys), through(view, limit.queries)};
    for (auto* parts : {&masks.conditions, &masks.biases}) {
      for (Expr& part : *parts) part = through(view, part);
    }
    return masks;
  }

  std::optional<LinearTerms> terms_of(Expr x) {
    if (!is_integer(x)) return std::nullopt;
    if (same_for_all_queries(x) || same_for_all_keys(x)) {
      const Expr wide = cast(x, DType::i64);
      const Expr zero = scalar_like(wide, 0.0);
      return same_for_all_keys(x) ? LinearTerms{zero, wide} : LinearTerms{wide, zero};
    }
    const auto node = producer(x);
    if (!node || node->operands.empty()) return std::nullopt;
    const auto a = terms_of(r_.operand(*node, 0));
    if (a && is_plain_view(*node))
      return LinearTerms{through(*node, a->keys), through(*node, a->queries)};
    // A narrower type could wrap around.
    const auto opcode = x.dtype() == DType::i64 ? node->op->opcode : std::nullopt;
    if (a && opcode == Opcode::neg) return LinearTerms{-a->keys, -a->queries};
    const bool adds = opcode == Opcode::add;
    const auto b = adds || opcode == Opcode::sub ? terms_of(r_.operand(*node, 1)) : std::nullopt;
    if (!a || !b) return std::nullopt;
    return adds ? LinearTerms{a->keys + b->keys, a->queries + b->queries}
                : LinearTerms{a->keys - b->keys, a->queries - b->queries};
  }

  /// a + margin <= b
  std::optional<Masks> at_most(Expr a, Expr b, double margin) {
    const auto distance = a.dtype() == DType::i64 ? r_.made_by(a, Opcode::abs) : std::nullopt;
    const auto left = terms_of(distance ? r_.operand(*distance, 0) : a);
    const auto right = terms_of(b);
    if (!left || !right) return std::nullopt;
    const Expr room = right->queries - margin;
    Masks masks{{{left->keys - right->keys, room - left->queries}}};
    if (distance) masks.limits.push_back({-left->keys - right->keys, room + left->queries});
    return masks;
  }

  std::optional<Masks> open_comparison(const Node& node, bool wanted) {
    const Expr a = r_.operand(node, 0);
    const Expr b = r_.operand(node, 1);
    const Opcode opcode = *node.op->opcode;
    if (opcode == Opcode::le) return wanted ? at_most(a, b, 0) : at_most(b, a, 1);
    if (opcode == Opcode::lt) return wanted ? at_most(a, b, 1) : at_most(b, a, 0);
    const bool equal = (opcode == Opcode::eq) == wanted;
    auto both = equal ? at_most(a, b, 0) : std::nullopt;
    if (const auto other = both ? at_most(b, a, 0) : std::nullopt) {
      both->append(*other);
      return both;
    }
    return r_.number(b) == 0 ? std::optional(holding(a, !equal)) : std::nullopt;
  }

  std::optional<Masks> open_condition(Expr x, bool wanted) {
    const auto node = producer(x);
    if (!node || node->operands.empty()) return std::nullopt;
    const Expr a = r_.operand(*node, 0);
    if (is_plain_view(*node)) return through(*node, holding(a, wanted));
    const bool boolean = x.dtype() == DType::boolean;
    if (node->op->is(Builtin::cast) && (boolean || a.dtype() == DType::boolean))
      return holding(a, wanted);
    const auto opcode = node->op->opcode;
    if (opcode == Opcode::logical_not) return holding(a, !wanted);
    if (opcode >= Opcode::eq && opcode <= Opcode::le) return open_comparison(*node, wanted);

    const auto both = [&](Masks first, Expr second) {
      first.append(holding(second, wanted));
      return first;
    };
    const bool is_and = opcode == Opcode::logical_and ||
                        (boolean && (opcode == Opcode::bitwise_and || opcode == Opcode::mul));
    const bool is_or = opcode == Opcode::logical_or || (boolean && opcode == Opcode::bitwise_or);
    if (wanted ? is_and : is_or) return both(holding(a, wanted), r_.operand(*node, 1));
    for (std::size_t i = 1; opcode == Opcode::where && i <= 2; ++i) {
      const auto number = r_.number(r_.operand(*node, i));
      if (number && (*number != 0) != wanted)
        return both(holding(a, i == 2), r_.operand(*node, 3 - i));
    }
    return std::nullopt;
  }

  std::optional<Masks> open_bias(Expr x) {
    const auto node = producer(x);
    if (!node || node->operands.empty()) return std::nullopt;
    const Expr a = r_.operand(*node, 0);
    if (is_plain_view(*node)) return through(*node, adding(a));
    if (node->op->is(Builtin::cast) && !is_integer(a)) return adding(a);
    const auto both = [&](Masks first, Expr second) {
      first.append(adding(second));
      return first;
    };
    if (node->op->opcode == Opcode::add) return both(adding(a), r_.operand(*node, 1));
    for (std::size_t i = 1; node->op->opcode == Opcode::where && i <= 2; ++i) {
      if (r_.number(r_.operand(*node, i)) == -HUGE_VAL)
        return both(holding(a, i == 2), r_.operand(*node, 3 - i));
    }
    return std::nullopt;
  }

  Rewriter& r_;
  int visits_ = 0;
};

}  // namespace

void Masks::append(const Masks& more) {
  limits.insert(limits.end(), more.limits.begin(), more.limits.end());
  conditions.insert(conditions.end(), more.conditions.begin(), more.conditions.end());
  biases.insert(biases.end(), more.biases.begin(), more.biases.end());
}

Masks masks_where(Rewriter& r, Expr condition, bool wanted) {
  return Reader(r).holding(condition, wanted);
}

Masks masks_adding(Rewriter& r, Expr bias) { return Reader(r).adding(bias); }

Size size_from_end(Expr x, int dim) { return -dim <= x.rank() ? x.size(dim) : 1; }

Shape leading(Expr x) {
  Shape shape = x.shape();
  shape.resize(std::max(x.rank() - 2, 0));
  return shape;
}

bool keeps_matrices(Rewriter& r, const Node& reshape) {
  const Expr from = r.operand(reshape, 0);
  const Expr to = r.result(reshape);
  return from.rank() >= 2 && to.rank() >= 2 && from.size(-1) == to.size(-1) &&
         from.size(-2) == to.size(-2);
}

Expr regroup_leading(Expr x, const Shape& from, const Shape& to) {
  if (from == to) return x;
  const auto before_matrix = [&](Shape shape) {
    shape.insert(shape.end(), {size_from_end(x, -2), size_from_end(x, -1)});
    return shape;
  };
  if (product(leading(x)) == 1) return reshape(x, before_matrix({}));
  return reshape(expand(x, before_matrix(from)), before_matrix(to));
}

}  // namespace koila
