// ATen's elementwise operators. Scripts call the same ones on plain numbers.

#include <algorithm>
#include <limits>
#include <numbers>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/torch/aten/call.h"
#include "compiler/ops/custom_gradient.h"

namespace koila {
namespace {

using R = AtenResult;

/// A number, if no argument is a tensor.
R like_arguments(AtenCall& c, Expr y) {
  if (std::ranges::any_of(c.arguments, is_tensor, &AtenArgument::value)) return y;
  if (y.dtype() == DType::boolean) return AtenValue{c.context.number(y) != 0};
  return is_floating(y.dtype()) ? AtenValue{c.context.number(y)} : AtenValue{c.context.size(y)};
}

Expr real(AtenCall& c) { return c.promoted({c.at(0)}, true)[0]; }
std::vector<Expr> pair(AtenCall& c, bool real = false) {
  return c.promoted({c.at(0), c.at(1)}, real);
}
Expr call(std::string_view name, Expr x) { return pointwise(name, {x}); }

/// Truth values count as 0 and 1.
Expr arithmetic(std::string_view name, Expr a, Expr b) {
  if (a.dtype() != DType::boolean) return pointwise(name, {a, b});
  return cast(pointwise(name, {cast(a, DType::i64), cast(b, DType::i64)}), DType::boolean);
}

/// A formula in the first two arguments. PyTorch does not round a number, or a tensor with no
/// dimensions, to the 16 bits of the other operand: x / 1e5 is not 0 in float16.
template <class Formula>
R of_pair(AtenCall& c, bool real, const Formula& formula) {
  std::vector<Expr> x = pair(c, real);
  const DType dtype = x[0].dtype();
  if (dtype == accumulator_type(dtype)) return like_arguments(c, formula(x[0], x[1]));
  // A kernel reads a literal as float32, whatever its type, but folding would round it.
  bool wide = false;
  for (std::size_t i = 0; i < 2; ++i) {
    const Expr given = c.tensor(c.at(i));
    if (!is_tensor(c.at(i))) {
      x[i] = scalar_like(x[i], c.scalar(c.at(i)));
    } else if (c.context.known(given) != nullptr || (given.rank() == 0 && given.dtype() != dtype)) {
      wide = true;
    }
  }
  for (std::size_t i = 0; wide && i < 2; ++i)
    x[i] = cast(x[i].rank() == 0 ? c.tensor(c.at(i)) : x[i], DType::f32);
  return cast(formula(x[0], x[1]), dtype);
}

R add_or_subtract(AtenCall& c) {
  if (c.op == "add" && c.at(0).as<std::shared_ptr<AtenList>>() != nullptr) {
    std::vector<AtenValue> items = items_of(c.at(0)).items;
    const std::vector<AtenValue>& more = items_of(c.at(1)).items;
    if (std::ssize(items) + std::ssize(more) > kMaxSteps)
      fail("a list cannot be longer than ", kMaxSteps);
    items.insert(items.end(), more.begin(), more.end());
    return list_of(items);
  }
  return of_pair(c, false, [&](Expr a, Expr b) {
    if (c.op == "rsub") std::swap(a, b);
    if (c.number("alpha", 1) != 1) b = b * c.number("alpha");
    return arithmetic(c.op == "add" ? "add" : "sub", a, b);
  });
}

R divide(AtenCall& c) {
  const bool floors = c.op == "floor_divide" || c.op == "floordiv";
  const std::string mode = c.text("rounding_mode", floors ? "floor" : "");
  return of_pair(c, mode.empty(), [&](Expr a, Expr b) {
    if (mode.empty()) return a / b;
    if (is_floating(a.dtype())) {
      const Expr whole = mode == "floor" ? floor_divide(a, b) : with_slopes(call(mode, a / b), {});
      return with_zero_gradients(whole, {a, b});
    }
    return mode == "floor" ? (a - pointwise("remainder", {a, b})) / b : a / b;
  });
}

bool same_value(AtenCall& c, const AtenValue& a, const AtenValue& b) {
  if (a.is_none() || b.is_none()) return a.is_none() && b.is_none();
  if (a.as<std::string>() != nullptr)
    return b.as<std::string>() != nullptr && *a.as<std::string>() == *b.as<std::string>();
  return std::ranges::equal(items_of(a).items, items_of(b).items,
                            [&](const AtenValue& p, const AtenValue& q) {
                              return c.context.assume_equal(c.size(p), c.size(q));
                            });
}

R compare(AtenCall& c) {
  const AtenValue& a = c.at(0);
  if ((c.op == "eq" || c.op == "ne") &&
      (a.is_none() || c.at(1).is_none() || a.as<std::string>() != nullptr ||
       a.as<std::shared_ptr<AtenList>>() != nullptr)) {
    return AtenValue{same_value(c, a, c.at(1)) == (c.op == "eq")};
  }
  const std::vector<Expr> x = pair(c);
  if (c.op == "gt" || c.op == "ge")
    return like_arguments(c, c.op == "gt" ? lt(x[1], x[0]) : le(x[1], x[0]));
  return like_arguments(c, pointwise(c.op, x));
}

R bitwise(AtenCall& c) {
  const std::vector<Expr> x = pair(c);
  const std::string name =
      c.op.starts_with("__") ? c.op.substr(2, c.op.size() - 4) : c.op.substr(8);
  return like_arguments(
      c, pointwise((x[0].dtype() == DType::boolean ? "logical_" : "bitwise_") + name, x));
}

R clamp_to(AtenCall& c) {
  const auto bound = [&](std::string_view name) { return c.has(name) ? c.get(name) : c.at(0); };
  const std::vector<Expr> x = c.promoted({c.at(0), bound("min"), bound("max")});
  return clamp(x[0], c.has("min") ? std::optional(x[1]) : std::nullopt,
               c.has("max") ? std::optional(x[2]) : std::nullopt);
}

R hard_tanh(AtenCall& c) {
  const Expr x = c.x();
  const Expr low = scalar_like(x, c.op == "relu6" ? 0 : c.number("min_val", -1));
  const Expr high = scalar_like(x, c.op == "relu6" ? 6 : c.number("max_val", 1));
  return where(le(x, low), low, where(le(high, x), high, x));
}

R hard_swish(AtenCall& c) {
  const Expr x = c.x();
  const Expr live = where(le(x, scalar_like(x, -3)), scalar_like(x, 0), x);
  const Expr slope = where(le(scalar_like(x, 3), x), scalar_like(x, 1), live / 3.0 + 0.5);
  return with_slopes(x * hard_sigmoid(x), {{live, slope}});
}

R interpolated(AtenCall& c) {
  const std::vector<Expr> x = c.promoted({c.at(0), c.at(1), c.at(2)});
  const Expr weight = x[2];
  const Expr gap = x[1] - x[0];
  // From the nearer end, so that a weight of 1 gives that end exactly.
  const Expr y = where(lt(abs(weight), scalar_like(weight, 0.5)), x[0] + weight * gap,
                       x[1] + (weight - 1.0) * gap);
  return with_slopes(y, {{x[0], 1.0 - weight}, {x[1], weight}, {weight, gap}});
}

R without_nan(AtenCall& c) {
  const Expr x = c.x();
  if (!is_floating(x.dtype())) return x;
  const double largest = x.dtype() == DType::f16    ? 65504
                         : x.dtype() == DType::bf16 ? 0x1.fep127
                         : x.dtype() == DType::f32  ? 0x1.fffffep127
                                                    : std::numeric_limits<double>::max();
  const Expr bound = where(lt(x, scalar_like(x, 0)), scalar_like(x, c.number("neginf", -largest)),
                           scalar_like(x, c.number("posinf", largest)));
  return where(call("isnan", x), scalar_like(x, c.number("nan", 0)),
               where(call("isinf", x), bound, x));
}

void add_unary(AtenTable& t) {
  t.add("abs neg sign relu isnan isinf logical_not",
        [](AtenCall& c) { return like_arguments(c, call(c.op, c.x())); });
  t.add(
      "reciprocal sqrt rsqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh asinh "
      "acosh atanh erf sigmoid",
      [](AtenCall& c) { return like_arguments(c, call(c.op, real(c))); });
  t.add("floor ceil round trunc", [](AtenCall& c) {
    const Expr y = is_floating(c.x().dtype()) ? call(c.op, c.x()) : c.x();
    return like_arguments(c, is_tensor(c.at(0)) ? y : cast(y, DType::i64));
  });
  t.add("square", [](AtenCall& c) -> R {
    const Expr x = c.promoted({c.at(0), {Size(2)}})[0];
    return x * x;
  });
  t.add("log2", [](AtenCall& c) -> R { return log(real(c)) / std::numbers::ln2; });
  t.add("log10", [](AtenCall& c) -> R { return log(real(c)) / std::numbers::ln10; });
  t.add("exp2",
        [](AtenCall& c) -> R { return pointwise("pow", {scalar_like(real(c), 2), real(c)}); });
  t.add("isfinite", [](AtenCall& c) -> R { return eq(c.x() - c.x(), scalar_like(c.x(), 0)); });
  t.add("bitwise_not", [](AtenCall& c) -> R {
    return c.x().dtype() == DType::boolean ? call("logical_not", c.x()) : -c.x() - 1.0;
  });
  t.add("nan_to_num", without_nan);
}

void add_binary(AtenTable& t) {
  t.add("add sub rsub", add_or_subtract);
  t.add("div true_divide floor_divide floordiv", divide);
  t.add("eq ne lt le gt ge", compare);
  t.add("__and__ __or__ __xor__ bitwise_and bitwise_or bitwise_xor", bitwise);
  t.add("mul", [](AtenCall& c) {
    return of_pair(c, false, [](Expr a, Expr b) { return arithmetic("mul", a, b); });
  });
  t.add("pow fmod remainder maximum minimum", [](AtenCall& c) {
    const std::vector<Expr> x = pair(c);
    return like_arguments(c, arithmetic(c.op, x[0], x[1]));
  });
  t.add("prim::max prim::min", [](AtenCall& c) {
    return like_arguments(c, pointwise(c.op == "prim::max" ? "maximum" : "minimum", pair(c)));
  });
  t.add("logical_and logical_or logical_xor",
        [](AtenCall& c) -> R { return pointwise(c.op, pair(c)); });
  t.add("clamp clip clamp_min clamp_max", clamp_to);
  t.add("where", [](AtenCall& c) -> R {
    if (c.arguments.size() == 1) return c.context.nonzero(c.x());
    std::vector<Expr> x = c.promoted({c.at(1), c.at(2)});
    const bool numbers = !is_tensor(c.at(1)) && !is_tensor(c.at(2)) && is_floating(x[0].dtype());
    const Expr y = where(cast(c.x(), DType::boolean), x[0], x[1]);
    return numbers ? cast(y, c.default_dtype) : y;
  });
  t.add("masked_fill", [](AtenCall& c) -> R {
    return where(cast(c.tensor("mask"), DType::boolean), cast(c.tensor("value"), c.x().dtype()),
                 c.x());
  });
  t.add_wide("lerp", interpolated);
  t.add_wide("addcmul addcdiv", [](AtenCall& c) -> R {
    const std::vector<Expr> x = c.promoted({c.at(0), c.at(1), c.at(2)});
    const Expr term = c.op == "addcmul" ? x[1] * x[2] : x[1] / x[2];
    return x[0] + (c.number("value", 1) == 1 ? term : term * c.number("value"));
  });
}

void add_activations(AtenTable& t) {
  t.add("gelu", [](AtenCall& c) -> R {
    return call(c.text("approximate", "none") == "tanh" ? "gelu_tanh" : "gelu", c.x());
  });
  t.add("silu", [](AtenCall& c) -> R { return c.x() * call("sigmoid", c.x()); });
  t.add_wide("mish", [](AtenCall& c) -> R { return c.x() * call("tanh", softplus(c.x())); });
  t.add("hardsigmoid", [](AtenCall& c) -> R { return hard_sigmoid(c.x()); });
  t.add("hardswish", hard_swish);
  t.add("hardtanh relu6", hard_tanh);
  t.add_wide("log_sigmoid", [](AtenCall& c) -> R { return -softplus(-c.x()); });
  t.add("leaky_relu", [](AtenCall& c) -> R {
    return leaky_relu(c.x(), scalar_like(c.x(), c.number("negative_slope", 0.01)));
  });
  t.add("prelu", [](AtenCall& c) -> R {
    const Expr x = c.x();
    const Expr slope = x.rank() == 0
                           ? reshape(c.tensor("weight"), {})
                           : along(c.tensor("weight"), std::min(1, x.rank() - 1), x.rank());
    // The side that is not taken must stay finite, or the weight's gradient of 0 becomes NaN.
    const Expr positive = lt(scalar_like(x, 0), x);
    return where(positive, x, where(positive, scalar_like(x, 0), x) * slope);
  });
  t.add_wide("elu", [](AtenCall& c) -> R {
    return elu(c.x(), c.number("alpha", 1), c.number("input_scale", 1)) * c.number("scale", 1);
  });
  t.add_wide("celu", [](AtenCall& c) -> R {
    return elu(c.x(), c.number("alpha", 1), 1 / c.number("alpha", 1));
  });
  t.add_wide("selu",
             [](AtenCall& c) -> R { return elu(c.x(), 1.6732632423543772) * 1.0507009873554805; });
  t.add_wide("softplus", [](AtenCall& c) -> R {
    const Expr scaled = c.x() * c.number("beta", 1);
    return where(lt(scalar_like(scaled, c.number("threshold", 20)), scaled), c.x(),
                 softplus(scaled) / c.number("beta", 1));
  });
  t.add("threshold", [](AtenCall& c) -> R {
    return where(le(c.x(), scalar_like(c.x(), c.number("threshold"))),
                 scalar_like(c.x(), c.number("value")), c.x());
  });
  t.add("glu", [](AtenCall& c) -> R {
    const int dim = c.dim("dim", -1);
    const std::vector<Expr> halves = split(c.x(), dim, Shape(2, floor_div(c.x().size(dim), 2)));
    return halves[0] * call("sigmoid", halves[1]);
  });
}

}  // namespace

void add_aten_pointwise(AtenTable& table) {
  add_unary(table);
  add_binary(table);
  add_activations(table);
}

}  // namespace koila
