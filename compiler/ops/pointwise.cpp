#include <cmath>
#include <numbers>

#include "compiler/ops/custom_gradient.h"
#include "compiler/ops/families.h"
#include "compiler/ops/math.h"
#include "runtime/kernels/arithmetic.h"

namespace koila {
namespace {

using B = const Backward&;
using Rule = std::function<Gradients(B)>;

/// Which element types an operator takes and gives.
enum class Kind : std::uint8_t { number, floating, integer, test, select };

struct Range {
  double low = -2;
  double high = 2;
};
constexpr Range kPositive{0.2, 2};
constexpr Range kUnit{-0.9, 0.9};

std::vector<Type> pointwise_types(const Typing& s, std::size_t arity, Kind kind) {
  s.operands(arity, arity);
  Shape shape;
  for (std::size_t i = 0; i < arity; ++i) shape = s.broadcast(shape, s.in(i).shape);
  if (kind == Kind::select) {
    if (s.in(0).dtype != DType::boolean) fail("the condition is not boolean");
    return {{s.same_dtype({1, 2}), shape}};
  }
  const DType dtype = kind == Kind::floating ? s.floating({0, 1}) : s.same_dtype({0, 1});
  if (kind == Kind::integer && is_floating(dtype)) fail("it needs integer operands");
  return {{kind == Kind::test ? DType::boolean : dtype, shape}};
}

Factors pointwise_factors(const Signature& s) { return s.parallel(s.out().shape); }

void add(OperatorTable& table, const std::string& name, Opcode opcode, Kind kind,
         Rule gradient = {}, Range range = {}) {
  const std::size_t arity = operand_count(opcode);
  Sample sample{{f32({3, 1, 4}), f32({5, 4}), f32({4})}, {}, range.low, range.high};
  sample.operands.resize(arity);
  if (kind == Kind::select) sample.operands[0].dtype = DType::boolean;
  for (Type& type : sample.operands) {
    if (kind == Kind::integer || (kind == Kind::test && arity == 2)) type.dtype = DType::i64;
  }
  define(table, {.name = "aten::" + name,
                 .types = [=](const Typing& s) { return pointwise_types(s, arity, kind); },
                 .factors = pointwise_factors,
                 .gradient = std::move(gradient),
                 .opcode = opcode,
                 .samples = {sample}});
}

Expr call(std::string_view name, Expr x) { return pointwise(name, {x}); }
Expr square(Expr x) { return x * x; }
Expr only_where(Expr condition, Expr x) { return where(condition, x, scalar_like(x, 0.0)); }

Gradients flat(B b) { return {zeros_like(b.x())}; }

/// A unary operator whose gradient is the result's times `slope`.
Rule times(Expr (*slope)(Expr x, Expr y)) {
  return [slope](B b) { return Gradients{b.grad() * slope(b.x(), b.y())}; };
}

Rule over(Expr (*divisor)(Expr x, Expr y)) {
  return [divisor](B b) { return Gradients{b.grad() / divisor(b.x(), b.y())}; };
}

/// As in PyTorch, equal operands share the gradient.
Gradients extreme_gradient(B b, Expr first_loses, Expr second_loses) {
  const Expr share = where(eq(b.x(0), b.x(1)), b.grad() * 0.5, b.grad());
  const Expr zero = scalar_like(share, 0.0);
  return {where(first_loses, zero, share), where(second_loses, zero, share)};
}

Gradients power_gradient(B b) {
  const Expr base = b.x(0);
  const Expr exponent = b.x(1);
  const Expr zero = scalar_like(base, 0.0);
  const Expr slope = exponent * pointwise("pow", {base, exponent - 1.0});
  const Expr is_flat = pointwise("logical_and", {eq(base, zero), le(zero, exponent)});
  return {where(eq(exponent, zero), zero, b.grad() * slope),
          b.grad() * where(is_flat, zero, b.y() * log(base))};
}

void define_unary(OperatorTable& t) {
  using enum Kind;
  using E = Expr;
  add(t, "neg", Opcode::neg, number, [](B b) { return Gradients{-b.grad()}; });
  add(t, "abs", Opcode::abs, number, times([](E x, E) { return call("sign", x); }));
  add(t, "sign", Opcode::sign, number, flat);
  add(t, "floor", Opcode::floor, number, flat);
  add(t, "ceil", Opcode::ceil, number, flat);
  add(t, "round", Opcode::round, number, flat);
  add(t, "trunc", Opcode::trunc, number, flat);
  add(t, "reciprocal", Opcode::reciprocal, floating, times([](E, E y) { return -square(y); }),
      kPositive);
  add(t, "sqrt", Opcode::sqrt, floating, over([](E, E y) { return y * 2.0; }), kPositive);
  add(t, "rsqrt", Opcode::rsqrt, floating, times([](E, E y) { return square(y) * y * -0.5; }),
      kPositive);
  add(t, "exp", Opcode::exp, floating, times([](E, E y) { return y; }));
  add(t, "expm1", Opcode::expm1, floating, times([](E, E y) { return y + 1.0; }));
  add(t, "log", Opcode::log, floating, over([](E x, E) { return x; }), kPositive);
  add(t, "log1p", Opcode::log1p, floating, over([](E x, E) { return x + 1.0; }), kPositive);
  add(t, "sin", Opcode::sin, floating, times([](E x, E) { return call("cos", x); }));
  add(t, "cos", Opcode::cos, floating, times([](E x, E) { return -call("sin", x); }));
  add(t, "tan", Opcode::tan, floating, times([](E, E y) { return square(y) + 1.0; }), kUnit);
  add(t, "asin", Opcode::asin, floating, times([](E x, E) { return rsqrt(1.0 - square(x)); }),
      kUnit);
  add(t, "acos", Opcode::acos, floating, times([](E x, E) { return -rsqrt(1.0 - square(x)); }),
      kUnit);
  add(t, "atan", Opcode::atan, floating, over([](E x, E) { return square(x) + 1.0; }));
  add(t, "sinh", Opcode::sinh, floating, times([](E x, E) { return call("cosh", x); }));
  add(t, "cosh", Opcode::cosh, floating, times([](E x, E) { return call("sinh", x); }));
  add(t, "tanh", Opcode::tanh, floating, times([](E, E y) { return 1.0 - square(y); }));
  add(t, "asinh", Opcode::asinh, floating, times([](E x, E) { return rsqrt(square(x) + 1.0); }));
  add(t, "acosh", Opcode::acosh, floating, times([](E x, E) { return rsqrt(square(x) - 1.0); }),
      {1.2, 3});
  add(t, "atanh", Opcode::atanh, floating, over([](E x, E) { return 1.0 - square(x); }), kUnit);
  add(t, "erf", Opcode::erf, floating,
      times([](E x, E) { return exp(-square(x)) * (2 * std::numbers::inv_sqrtpi); }));
  add(t, "sigmoid", Opcode::sigmoid, floating, times([](E, E y) { return y * (1.0 - y); }));
  add(t, "relu", Opcode::relu, number,
      [](B b) { return Gradients{pointwise("relu_backward", {b.grad(), b.y()})}; });
  add(t, "gelu", Opcode::gelu, floating,
      [](B b) { return Gradients{pointwise("gelu_backward", {b.grad(), b.x()})}; });
  add(t, "gelu_tanh", Opcode::gelu_tanh, floating,
      [](B b) { return Gradients{pointwise("gelu_tanh_backward", {b.grad(), b.x()})}; });
  add(t, "logical_not", Opcode::logical_not, test);
  add(t, "isnan", Opcode::isnan, test);
  add(t, "isinf", Opcode::isinf, test);
}

void define_binary(OperatorTable& t) {
  using enum Kind;
  add(t, "add", Opcode::add, number, [](B b) { return Gradients{b.grad(), b.grad()}; });
  add(t, "sub", Opcode::sub, number, [](B b) { return Gradients{b.grad(), -b.grad()}; });
  add(t, "mul", Opcode::mul, number, [](B b) {
    // The second operand is the usual place of a weight, whose gradient should not wait.
    const Expr second = b.grad() * b.x(0);
    return Gradients{b.grad() * b.x(1), second};
  });
  add(
      t, "div", Opcode::div, number,
      [](B b) { return Gradients{b.grad() / b.x(1), -b.grad() * (b.y() / b.x(1))}; }, kPositive);
  add(t, "pow", Opcode::pow, number, power_gradient, kPositive);
  add(
      t, "fmod", Opcode::fmod, number,
      [](B b) { return Gradients{b.grad(), -b.grad() * call("trunc", b.x(0) / b.x(1))}; },
      kPositive);
  add(
      t, "remainder", Opcode::remainder, number,
      [](B b) { return Gradients{b.grad(), -b.grad() * floor_divide(b.x(0), b.x(1))}; }, kPositive);
  add(t, "maximum", Opcode::maximum, number,
      [](B b) { return extreme_gradient(b, lt(b.x(0), b.x(1)), lt(b.x(1), b.x(0))); });
  add(t, "minimum", Opcode::minimum, number,
      [](B b) { return extreme_gradient(b, lt(b.x(1), b.x(0)), lt(b.x(0), b.x(1))); });
  add(t, "eq", Opcode::eq, test);
  add(t, "ne", Opcode::ne, test);
  add(t, "lt", Opcode::lt, test);
  add(t, "le", Opcode::le, test);
  add(t, "logical_and", Opcode::logical_and, test);
  add(t, "logical_or", Opcode::logical_or, test);
  add(t, "logical_xor", Opcode::logical_xor, test);
  add(t, "bitwise_and", Opcode::bitwise_and, integer);
  add(t, "bitwise_or", Opcode::bitwise_or, integer);
  add(t, "bitwise_xor", Opcode::bitwise_xor, integer);
  add(t, "relu_backward", Opcode::relu_backward, floating);
  add(t, "gelu_backward", Opcode::gelu_backward, floating);
  add(t, "gelu_tanh_backward", Opcode::gelu_tanh_backward, floating);
}

void define_custom_gradient(OperatorTable& table) {
  define(table,
         {.name = "koila::custom_gradient",  // the value, and then each Slope
          .types =
              [](const Typing& s) {
                if (s.arity() % 2 == 0) fail("it takes a value, and then pairs");
                for (std::size_t i = 1; i < s.arity(); ++i) {
                  s.same(s.broadcast(s.in(0).shape, s.in(i).shape), s.in(0).shape);
                  if (s.in(i).dtype != s.in(0).dtype) fail("its operands' types differ");
                }
                return std::vector{s.in(0)};
              },
          .factors = [](const Signature& s) { return s.parallel(s.out().shape); },
          .gradient =
              [](const Backward& b) {
                Gradients gradients(b.arity());
                for (std::size_t i = 1; i < b.arity(); i += 2) gradients[i] = b.grad() * b.x(i + 1);
                return gradients;
              },
          .decompose = [](const Signature&, Builder&, const std::vector<Expr>& x) { return x[0]; },
          .builtin = Builtin::custom_gradient,
          .samples = {{{f32({3, 4}), f32({4}), f32({3, 1})}}}});
}

}  // namespace

void define_pointwise(OperatorTable& table) {
  define_unary(table);
  define_binary(table);
  define_custom_gradient(table);
  add(table, "where", Opcode::where, Kind::select, [](B b) {
    return Gradients{std::nullopt, only_where(b.x(0), b.grad()),
                     where(b.x(0), scalar_like(b.grad(), 0.0), b.grad())};
  });
  define(table, {.name = "aten::to",
                 .types =
                     [](const Typing& s) {
                       s.operands(1, 1);
                       if (s.get<DType>("dtype") == DType::boolean) fail("aten::ne makes booleans");
                       return std::vector<Type>{{s.get<DType>("dtype"), s.in(0).shape}};
                     },
                 .factors = pointwise_factors,
                 .gradient = [](B b) { return Gradients{cast(b.grad(), b.x().dtype())}; },
                 .builtin = Builtin::cast,
                 .samples = {{{f32({3, 4})}, {{"dtype", DType::f64}}},
                             {{f32({3, 4})}, {{"dtype", DType::i32}}},
                             {{i64({3, 4})}, {{"dtype", DType::f32}}}}});
}

Expr pointwise(std::string_view name, const std::vector<Expr>& operands) {
  return operands.at(0).builder->node(concat("aten::", name), operands);
}

Expr cast(Expr x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (dtype == DType::boolean) return pointwise("ne", {x, scalar_like(x, Size(0))});
  return x.builder->node("aten::to", {x}, {{"dtype", dtype}});
}

Expr widened(Expr x) { return cast(x, accumulator_type(x.dtype())); }

Expr floor_divide(Expr a, Expr b) {
  const Expr zero = scalar_like(a, 0.0);
  const Expr rest = pointwise("fmod", {a, b});
  const Expr whole = call("round", (a - rest) / b);
  const Expr below = lt(call("sign", rest) * b, zero);
  return with_slopes(where(eq(b, zero), a / b, where(below, whole - 1.0, whole)), {});
}

Expr where(Expr condition, Expr a, Expr b) { return pointwise("where", {condition, a, b}); }
Expr exp(Expr x) { return call("exp", x); }
Expr log(Expr x) { return call("log", x); }
Expr sqrt(Expr x) { return call("sqrt", x); }
Expr rsqrt(Expr x) { return call("rsqrt", x); }
Expr eq(Expr a, Expr b) { return pointwise("eq", {a, b}); }
Expr lt(Expr a, Expr b) { return pointwise("lt", {a, b}); }
Expr le(Expr a, Expr b) { return pointwise("le", {a, b}); }
Expr operator-(Expr x) { return call("neg", x); }
Expr operator+(Expr a, Expr b) { return pointwise("add", {a, b}); }
Expr operator-(Expr a, Expr b) { return pointwise("sub", {a, b}); }
Expr operator*(Expr a, Expr b) { return pointwise("mul", {a, b}); }
Expr operator/(Expr a, Expr b) { return pointwise("div", {a, b}); }
Expr operator+(Expr a, double b) { return a + scalar_like(a, b); }
Expr operator-(Expr a, double b) { return a - scalar_like(a, b); }
Expr operator*(Expr a, double b) { return a * scalar_like(a, b); }
Expr operator/(Expr a, double b) { return a / scalar_like(a, b); }
Expr operator-(double a, Expr b) { return scalar_like(b, a) - b; }
Expr operator/(double a, Expr b) { return scalar_like(b, a) / b; }

}  // namespace koila
