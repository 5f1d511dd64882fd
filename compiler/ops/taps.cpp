// Weighted sums of slices, which serve embeddings and resizing, and their transpose.

#include "compiler/ops/families.h"
#include "compiler/ops/math.h"

namespace koila {
namespace {

using Types = std::vector<Type>;

Attributes tap_attributes(Expr x, int dim, const std::optional<Nearby>& nearby) {
  Attributes attributes{{"dim", Size(wrap_dim(dim, x.rank()))}};
  if (nearby) attributes["nearby"] = Shape{nearby->stride, nearby->spread, nearby->reach};
  return attributes;
}

std::optional<Nearby> nearby_of(const Signature& s) {
  if (!s.node().attributes.contains("nearby")) return std::nullopt;
  const auto numbers = s.integers("nearby");
  if (numbers.size() != 3 || numbers[0] < 1 || numbers[1] < 1 || numbers[2] < 0)
    fail("'nearby' takes a stride, a spread and a reach");
  return Nearby{numbers[0], numbers[1], numbers[2]};
}

/// In runs.
std::int64_t halo_of(const Nearby& nearby) {
  return (nearby.reach + nearby.stride - 1) / nearby.stride;
}

/// Operands: the data, an index [positions, taps], and perhaps weights like the index.
void check_taps(const Typing& s) {
  s.operands(2, 3);
  if (s.in(1).dtype != DType::i64) fail("the index is not i64");
  if (s.rank(1) != 2 || (s.arity() == 2 && s.in(1).shape[1] != 1))
    fail("the index has the wrong shape");
  if (s.arity() == 3) s.same(s.in(1).shape, s.in(2).shape);
}

/// Positions are a dimension of the result for take, and are summed over for put. Those that read
/// nearby elements are a window for both.
Factors tap_factors(const Signature& s, bool put) {
  const int dim = s.dim();
  Factors factors = s.parallel(s.in(0).shape, {dim});
  const Size& count = s.in(1).shape[0];
  std::vector<int> positions;
  if (const auto nearby = nearby_of(s)) {
    const Size runs = ceil_div(count, nearby->spread);
    const Size& elements = (put ? s.out() : s.in(0)).shape[dim];
    positions = {factors.add(runs), factors.add(nearby->spread, Factor::Kind::whole)};
    factors.factors[positions[0]] = {
        .size = runs,
        .window = dim,
        .halo = {halo_of(*nearby), halo_of(*nearby)},
        .haloed = put ? s.arity() : 1,
        .border = put ? std::optional(0.0) : std::nullopt,
        .uneven = count != runs * nearby->spread || elements != runs * nearby->stride};
    const int stride = factors.add(nearby->stride, Factor::Kind::whole);
    (put ? factors.results[0] : factors.operands[0])[dim] = {positions[0], stride};
  } else {
    positions = {factors.add(count, put ? Factor::Kind::reduce : Factor::Kind::parallel)};
  }
  for (std::size_t i = 1; i < s.arity(); ++i) factors.operands[i] = {positions, {}};
  (put ? factors.operands[0] : factors.results[0])[dim] = positions;
  return factors;
}

/// The tile's operands, with an index into the `length` elements from `first` on.
std::vector<Expr> with_local_index(const Tile& tile, const Size& first, const Size& length) {
  std::vector<Expr> operands = tile.operands;
  operands[1] = clamp_index(operands[1] - scalar_like(operands[1], first), length);
  return operands;
}

std::vector<Expr> take_tile(const Signature& s, const Tile& tile) {
  const Nearby nearby = nearby_of(s).value();
  const Expr x = tile.operands[0];
  const Size first = (tile.start - halo_of(nearby)) * nearby.stride;
  return x.builder->nodes("koila::take", with_local_index(tile, first, x.size(tile.dim)),
                          tap_attributes(x, tile.dim, {}));
}

/// What belongs to other tiles lands in a spare row at either end.
std::vector<Expr> put_tile(const Signature& s, const Tile& tile) {
  const std::int64_t stride = nearby_of(s).value().stride;
  const Expr x = tile.operands[0];
  Shape shape = x.shape();
  shape[tile.dim] = tile.length * stride + 2;
  const Expr wide = x.builder->node(
      "koila::put", with_local_index(tile, tile.start * stride - 1, shape[tile.dim]),
      {{"dim", Size(tile.dim)}, {"shape", shape}});
  return {narrow(wide, tile.dim, 1, tile.length * stride)};
}

void lower_taps(Lowering& l, bool put) {
  const View x = l.operand(0);
  const View index = l.operand(1, {0, 1});
  const Argument weight = l.arity() == 3 ? Argument(l.operand(2, {0, 1})) : Argument();
  const Destination out = l.result(0, order_of(x), {any_strides, put});
  std::vector<Argument> arguments{out.view, x, Size(l.dim()), index, weight};
  if (put) arguments.emplace_back(out.add);
  l.call(l.node().op->name, std::move(arguments));
}

Gradients take_gradient(const Backward& b) {
  Builder& builder = *b.x().builder;
  std::vector<Expr> operands{b.grad(), b.x(1)};
  if (b.arity() == 3) operands.push_back(b.x(2));
  Attributes attributes = b.node().attributes;
  attributes["shape"] = b.x().shape();
  Gradients gradients{builder.node("koila::put", operands, attributes)};
  if (b.arity() == 3) {
    const Expr products = take(b.x(), b.dim(), b.x(1)) * unsqueeze(b.grad(), b.dim() + 1);
    Dims others = all_dims(products);
    others.erase(others.begin() + b.dim(), others.begin() + b.dim() + 2);
    gradients.insert(gradients.end(), {std::nullopt, squeeze(sum(products, others), others)});
  }
  return gradients;
}

}  // namespace

void define_taps(OperatorTable& table) {
  define(table, {.name = "koila::take",
                 .types =
                     [](const Typing& s) {
                       check_taps(s);
                       Type type{s.same_dtype({0, 2}), s.in(0).shape};
                       type.shape[s.dim()] = s.in(1).shape[0];
                       return Types{type};
                     },
                 .factors = [](const Signature& s) { return tap_factors(s, false); },
                 .whole = "picks from anywhere along it",
                 .gradient = take_gradient,
                 .tile = take_tile,
                 .lower = [](Lowering& l) { lower_taps(l, false); },
                 .builtin = Builtin::take,
                 .samples = {{{f32({3, 4}), i64({5, 1})}, {{"dim", Size(0)}}},
                             {{f32({4, 3, 3}), i64({5, 2}), f32({5, 2})}, {{"dim", Size(1)}}}}});
  define(table,
         {.name = "koila::put",
          .types =
              [](const Typing& s) {
                check_taps(s);
                s.same(s.in(0).shape, s.get<Shape>("shape"), s.dim());
                s.same(s.in(0).shape[s.dim()], s.in(1).shape[0]);
                return Types{{s.floating({0, 2}), s.get<Shape>("shape")}};
              },
          .factors = [](const Signature& s) { return tap_factors(s, true); },
          .gradient =
              [](const Backward& b) {
                if (b.arity() == 3) fail("a weighted koila::put cannot be trained through");
                return Gradients{b.x().builder->node("koila::take", {b.grad(), b.x(1)},
                                                     tap_attributes(b.x(), b.dim(), nearby_of(b)))};
              },
          .combiner = Sink::sum,
          .tile = put_tile,
          .lower = [](Lowering& l) { lower_taps(l, true); },
          .builtin = Builtin::put,
          .samples = {{{f32({5, 4}), i64({5, 1})}, {{"dim", Size(0)}, {"shape", Shape{3, 4}}}}}});
}

Expr take(Expr x, int dim, Expr index, const std::optional<Nearby>& nearby) {
  const Shape positions = index.shape();
  const Expr taken = x.builder->node("koila::take", {x, reshape(index, {product(positions), 1})},
                                     tap_attributes(x, dim, nearby));
  Shape shape = x.shape();
  const auto place = shape.erase(shape.begin() + wrap_dim(dim, x.rank()));
  shape.insert(place, positions.begin(), positions.end());
  return reshape(taken, shape);
}

Expr resample(Expr x, int dim, Expr index, Expr weight, const std::optional<Nearby>& nearby) {
  return x.builder->node("koila::take", {x, index, weight}, tap_attributes(x, dim, nearby));
}

Expr clamp_index(Expr index, const Size& size) {
  const Expr above = pointwise("maximum", {index, scalar_like(index, 0.0)});
  return pointwise("minimum", {above, scalar_like(index, size - 1)});
}

}  // namespace koila
