// The nodes' operands are the query, the key and the value, and then the masks: a floating bias, a
// boolean gate, and the limits in pairs. A gradient's node has the output, the statistics and the
// output's gradient before its masks.
//
// A query's statistics are its highest score and the sum of exp(score - highest). Their log-sum-exp
// would lose the sum in a row that is masked with a huge finite number.

#include "compiler/ops/attention.h"

#include <algorithm>

#include "compiler/ops/families.h"
#include "compiler/ops/math.h"
#include "runtime/cost/attention_scratch.h"

namespace koila {
namespace {

using Types = std::vector<Type>;

constexpr int kGroup = 2;
constexpr int kQueries = 3;
constexpr int kKeys = 4;
constexpr std::size_t kForwardOperands = 3;
constexpr std::size_t kBackwardOperands = 6;

Shape with_width(Shape shape, const Size& width) {
  shape.back() = width;
  return shape;
}

Shape scores_of(const Signature& s) { return with_width(s.in(0).shape, s.in(1).shape[3]); }

Types forward_types(const Typing& s, std::size_t first_mask) {
  for (std::size_t i = 0; i < std::max(s.arity(), first_mask); ++i) {
    if (s.rank(i) != 5) fail("its operands must have 5 dimensions");
  }
  const DType dtype = s.floating({0, 1, 2});
  const Shape& query = s.in(0).shape;
  s.same(s.in(1).shape, {query[0], query[1], 1, s.in(1).shape[3], query[4]});
  s.same(s.in(2).shape, s.in(1).shape, 4);
  for (std::size_t i = first_mask; i < s.arity(); ++i)
    s.same(s.broadcast(scores_of(s), s.in(i).shape), scores_of(s));
  return {{dtype, with_width(query, s.in(2).shape[4])},
          {accumulator_type(dtype), with_width(query, 2)}};
}

/// b h g q ., b h . k ., b h . k ., masks b h g q k -> b h g q .
Factors shared_factors(const Signature& s, std::size_t first_mask) {
  Factors factors = s.parallel(scores_of(s));
  for (std::size_t i = 0; i < first_mask; ++i) factors.operands[i][kKeys].clear();
  factors.operands[1] = factors.operands[2] = {{0}, {1}, {}, {kKeys}, {}};
  return factors;
}

Factors forward_factors(const Signature& s) {
  Factors factors = shared_factors(s, kForwardOperands);
  factors.factors[kKeys].kind = Factor::Kind::reduce;
  factors.results[0] = factors.results[1] = factors.operands[0];
  return factors;
}

/// "of" counts the query, the key, the value and the bias.
Types backward_types(const Typing& s) {
  const Types forward = forward_types(s, kBackwardOperands);
  if (s.in(3) != forward[0] || s.in(4) != forward[1]) fail("it needs attention's results");
  s.same(s.in(5).shape, forward[0].shape);
  Types types;
  for (const std::int64_t of : s.integers("of")) {
    if (of < 0 || of > 3) fail("attention has no operand ", of);
    types.push_back(of == 3 ? Type{forward[1].dtype, scores_of(s)} : s.in(of));
  }
  return types;
}

Factors backward_factors(const Signature& s) {
  Factors factors = shared_factors(s, kBackwardOperands);
  const std::int64_t of = s.integers("of").at(0);
  if (of == 3) return factors;
  factors.results[0] = factors.operands[of];
  for (const int summed : of == 0 ? Dims{kKeys} : Dims{kGroup, kQueries})
    factors.factors[summed].kind = Factor::Kind::reduce;
  return factors;
}

Gradients attention_gradient(const Backward& b) {
  std::vector<Expr> operands{b.x(0), b.x(1), b.x(2), b.y(0), b.y(1), b.grad()};
  for (std::size_t i = kForwardOperands; i < b.arity(); ++i) operands.push_back(b.x(i));
  Gradients gradients;
  for (int of = 0; of < static_cast<int>(b.arity()) && is_floating(b.in(of).dtype); ++of) {
    gradients.emplace_back(b.x().builder->node(
        "koila::attention_grad", operands, {{"of", Shape{of}}, {"scale", b.get<double>("scale")}}));
  }
  return gradients;
}

/// For so many matrix products. A limit that differs from query to query is taken to hide half.
Size flops_of(const Signature& s, std::size_t first_mask, std::int64_t products) {
  bool halved = false;
  for (std::size_t i = first_mask; i < s.arity(); ++i)
    halved = halved || (s.in(i).dtype == DType::i64 && s.in(i).shape[kQueries] != 1);
  const Size each = (products * (s.in(0).shape[4] + s.in(2).shape[4])) + 30;
  return floor_div(product(scores_of(s)) * each, halved ? 2 : 1);
}

/// All the gradients together take five products, of which the first two are shared.
Size backward_flops(const Signature& s) {
  const std::vector<std::int64_t> of = s.integers("of");
  const bool shared = std::ranges::count(of, 0) > 0 || of.size() > 1;
  return flops_of(s, kBackwardOperands, std::ssize(of) + (shared ? 2 : 0));
}

bool has_dense_rows(const View& view) { return view.shape.back() == 1 || view.strides.back() == 1; }

View dense_rows(Lowering& l, std::size_t i) {
  const View view = l.operand(i);
  return has_dense_rows(view) || l.in(i).dtype == DType::i64 ? view : l.operand(i, row_major(5));
}

/// Heads lie side by side for each position, where the projections around attention want them.
Destination by_position(Lowering& l, std::size_t result, bool adding) {
  return l.result(result, {0, 3, 1, 2, 4}, {has_dense_rows, adding});
}

/// The operands as both kernels take them, and their sizes for the bound on scratch.
std::pair<std::vector<Argument>, AttentionSizes> kernel_arguments(Lowering& l,
                                                                  std::size_t first_mask) {
  std::vector<Argument> arguments;
  std::vector<View> masks;
  for (std::size_t i = 0; i < l.arity(); ++i) {
    if (i < first_mask) {
      arguments.emplace_back(dense_rows(l, i));
    } else {
      masks.push_back(dense_rows(l, i));
    }
  }
  const AttentionSizes sizes{l.in(0).dtype, scores_of(l), l.in(0).shape[4], l.in(2).shape[4],
                             first_mask == kBackwardOperands};
  arguments.insert(arguments.end(), {masks, l.get<double>("scale")});
  return {arguments, sizes};
}

void lower_forward(Lowering& l) {
  auto [arguments, sizes] = kernel_arguments(l, kForwardOperands);
  arguments.insert(arguments.begin(), {by_position(l, 0, false).view,
                                       l.result(1, row_major(5), {has_dense_rows}).view});
  arguments.emplace_back(l.get<bool>("zero_masked"));
  l.call("koila::attention", std::move(arguments), attention_scratch(sizes));
}

void lower_backward(Lowering& l) {
  auto [arguments, sizes] = kernel_arguments(l, kBackwardOperands);
  const Shape& of = l.get<Shape>("of");
  std::vector<View> gradients;
  Shape adding;
  for (std::size_t i = 0; i < of.size(); ++i) {
    const Destination to =
        of[i] == 3 ? l.result(i, row_major(5), {has_dense_rows, true}) : by_position(l, i, true);
    gradients.push_back(to.view);
    adding.emplace_back(to.add ? 1 : 0);
  }
  arguments.insert(arguments.begin(), {gradients, of, adding});
  l.call("koila::attention_grad", std::move(arguments), attention_scratch(sizes));
}

std::vector<Sample> forward_samples() {
  const auto sample = [](Types masks) {
    masks.insert(masks.begin(), {f32({3, 4, 3, 5, 4}), f32({3, 4, 1, 7, 4}), f32({3, 4, 1, 7, 3})});
    return Sample{masks, {{"scale", 0.5}, {"zero_masked", true}}};
  };
  return {sample({}), sample({f32({1, 4, 3, 5, 7}), i64({3, 1, 1, 1, 7}), i64({1, 1, 1, 5, 1})})};
}

void lower_attention_merger(Lowering& l) {
  l.call("koila::merge_attention",
         {l.operand(0), l.operand(1), l.operand(2), l.operand(3), l.get<bool>("zero_masked")},
         merge_attention_scratch(l.in(0).dtype, l.in(0).shape));
}

}  // namespace

void define_attention(OperatorTable& table) {
  define(table, {.name = "koila::attention",
                 .types = [](const Typing& s) { return forward_types(s, kForwardOperands); },
                 .factors = forward_factors,
                 .whole = "needs all the keys for each query",
                 .gradient = attention_gradient,
                 .flops = [](const Signature& s) { return flops_of(s, kForwardOperands, 2); },
                 .merge =
                     [](const Signature& s, const Merge& m) {
                       m.totals[0].builder->nodes(
                           "koila::merge_attention",
                           {m.totals[0], m.totals[1], m.parts[0], m.parts[1]},
                           {{"dim", Size(4)}, {"zero_masked", s.get<bool>("zero_masked")}});
                     },
                 .merges_wide = true,
                 .lower = lower_forward,
                 .builtin = Builtin::attention,
                 .samples = forward_samples()});
  define(table, {.name = "koila::attention_grad",
                 .types = backward_types,
                 .factors = backward_factors,
                 .whole = "needs all the keys for each query",
                 .flops = backward_flops,
                 .combiner = Sink::sum,
                 .lower = lower_backward,
                 .joins = true,
                 .builtin = Builtin::attention_grad});
  define_merger(table, "koila::merge_attention", lower_attention_merger);
}

Expr attention(const Attention& operands) {
  std::vector<Expr> all{operands.query, operands.key, operands.value};
  if (operands.bias) all.push_back(*operands.bias);
  if (operands.gate) all.push_back(*operands.gate);
  for (const Limit& limit : operands.limits) all.insert(all.end(), {limit.keys, limit.queries});
  return operands.query.builder->node(
      "koila::attention", all, {{"scale", operands.scale}, {"zero_masked", operands.zero_masked}});
}

}  // namespace koila
