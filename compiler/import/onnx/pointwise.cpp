// ONNX's elementwise operators.

#include <algorithm>
#include <cctype>

#include "compiler/import/compose/formulas.h"
#include "compiler/import/onnx/call.h"

namespace koila {
namespace {

const std::map<std::string, std::string, std::less<>>& renamed() {
  static const std::map<std::string, std::string, std::less<>> names{{"And", "logical_and"},
                                                                     {"BitwiseAnd", "bitwise_and"},
                                                                     {"BitwiseOr", "bitwise_or"},
                                                                     {"BitwiseXor", "bitwise_xor"},
                                                                     {"Equal", "eq"},
                                                                     {"Less", "lt"},
                                                                     {"LessOrEqual", "le"},
                                                                     {"Max", "maximum"},
                                                                     {"Min", "minimum"},
                                                                     {"Not", "logical_not"},
                                                                     {"Or", "logical_or"},
                                                                     {"Sum", "add"},
                                                                     {"Mean", "add"},
                                                                     {"Xor", "logical_xor"}};
  return names;
}

std::string opcode_of(std::string op) {
  if (const auto found = renamed().find(op); found != renamed().end()) return found->second;
  std::ranges::transform(op, op.begin(), [](unsigned char c) { return std::tolower(c); });
  return op;
}

Results direct(OnnxCall& c) { return pointwise(opcode_of(c.node.op), c.inputs()); }

Results variadic(OnnxCall& c) {
  Expr total = c.input();
  for (std::size_t i = 1; i < c.values.size(); ++i) {
    total = pointwise(opcode_of(c.node.op), {total, c.input(i)});
  }
  return c.node.op == "Mean" ? total / static_cast<double>(c.values.size()) : total;
}

Results pow(OnnxCall& c) {
  const Expr x = c.input(0);
  const Expr exponent = c.input(1);
  const DType dtype =
      is_floating(x.dtype()) || !is_floating(exponent.dtype()) ? x.dtype() : DType::f64;
  return cast(pointwise("pow", {cast(x, dtype), cast(exponent, dtype)}), x.dtype());
}

Expr convert(OnnxCall& c, DType dtype) {
  c.ignore("saturate");  // both are for 8-bit floats
  c.ignore("round_mode");
  return cast(c.input(), dtype);
}

Results cast_to(OnnxCall& c) {
  // Where it promotes an operand, the legacy exporter writes PyTorch's number for bfloat16, which
  // is ONNX's for a complex type. ONNX has no cast to a complex type.
  constexpr std::int64_t kPyTorchBfloat16 = 15;
  const std::int64_t code = c.get<std::int64_t>("to");
  if (!c.from_pytorch || code != kPyTorchBfloat16) return convert(c, onnx_dtype(code));
  c.context.note("the exporter wrote a cast to bfloat16 as one to COMPLEX128; read it as bfloat16");
  return convert(c, DType::bf16);
}

Results clip(OnnxCall& c) {
  const auto bound = [&](std::string_view name, std::size_t i) -> std::optional<Expr> {
    const auto* number = c.find<double>(name);
    return number != nullptr ? scalar_like(c.input(), *number) : c.optional(i);
  };
  return clamp(c.input(), bound("min", 1), bound("max", 2));
}

Results is_inf(OnnxCall& c) {
  const Expr x = c.input();
  const auto wanted = [&](std::string_view name) {
    return full(c.context, {}, DType::boolean, c.flag(name, true) ? 1 : 0);
  };
  const Expr side =
      where(lt(x, scalar_like(x, 0)), wanted("detect_negative"), wanted("detect_positive"));
  return pointwise("logical_and", {pointwise("isinf", {x}), side});
}

Results bit_shift(OnnxCall& c) {
  const Expr x = c.input();
  const Expr factor =
      pointwise("pow", {value_of(c.context, 2), cast(clamp(c.input(1), 0, 32), DType::i64)});
  if (x.dtype() != DType::u8) fail("it takes unsigned integers, not ", x.type());
  const Expr wide = cast(x, DType::i64);
  return cast(c.choice("direction", {"LEFT", "RIGHT"}) == 0 ? wide * factor : wide / factor,
              x.dtype());
}

/// A scale or zero point, for the whole tensor, for one axis, or for blocks along one axis.
Expr spread(OnnxCall& c, Expr values) {
  const Expr x = c.input();
  const std::int64_t axis = c.integer("axis", 1);
  const std::int64_t block = c.integer("block_size", 0);
  c.context.freeze(values);
  if (product(values.shape()) == 1) return reshape(values, {});
  const int dim = wrap_dim(axis, x.rank());
  if (block <= 0) return along(values, dim, x.rank());
  return take(values, dim, arange(c.context, x.size(dim)) / value_of(c.context, block));
}

Results dequantize(OnnxCall& c) {
  const Expr scale = spread(c, c.input(1));
  Expr x = cast(c.input(), DType::i32);
  if (c.has(2)) x = x - cast(spread(c, c.input(2)), DType::i32);
  const std::int64_t code = c.integer("output_dtype", 0);
  const DType dtype = code != 0 ? onnx_dtype(code) : scale.dtype();
  return cast(x, dtype) * cast(scale, dtype);
}

Results quantize(OnnxCall& c) {
  c.ignore("saturate");
  const std::int64_t code = c.integer("output_dtype", 0);
  const DType dtype = c.has(2) ? c.input(2).dtype() : code != 0 ? onnx_dtype(code) : DType::u8;
  if (is_floating(dtype) || element_bytes(dtype) > 2) fail("it cannot make ", dtype);
  const Expr scale = spread(c, c.input(1));
  Expr x = cast(pointwise("round", {cast(c.input(), scale.dtype()) / scale}), DType::f32);
  if (c.has(2)) x = x + cast(spread(c, c.input(2)), DType::f32);
  const double count = element_bytes(dtype) == 1 ? 256 : 65536;
  const double low = dtype == DType::u8 ? 0 : -count / 2;
  return cast(clamp(x, low, low + count - 1), dtype);
}

void add_activations(OnnxTable& t) {
  t["LeakyRelu"] = [](OnnxCall& c) -> Results {
    return leaky_relu(c.input(), scalar_like(c.input(), c.number("alpha", 0.01)));
  };
  t["PRelu"] = [](OnnxCall& c) -> Results { return leaky_relu(c.input(0), c.input(1)); };
  t["Elu"] = [](OnnxCall& c) -> Results { return elu(c.input(), c.number("alpha", 1)); };
  t["Selu"] = [](OnnxCall& c) -> Results {
    return elu(c.input(), c.number("alpha", 1.6732632423543772)) *
           c.number("gamma", 1.0507009873554805);
  };
  t["Celu"] = [](OnnxCall& c) -> Results {
    return elu(c.input(), c.number("alpha", 1), 1 / c.number("alpha", 1));
  };
  t["Softplus"] = [](OnnxCall& c) -> Results { return softplus(c.input()); };
  t["HardSigmoid"] = [](OnnxCall& c) -> Results {
    return hard_sigmoid(c.input(), c.number("alpha", 0.2), c.number("beta", 0.5));
  };
  t["Gelu"] = [](OnnxCall& c) -> Results {
    return pointwise(c.choice("approximate", {"none", "tanh"}) == 0 ? "gelu" : "gelu_tanh",
                     c.inputs());
  };
}

}  // namespace

void add_onnx_pointwise(OnnxTable& t) {
  for (const char* op : {"Abs",  "Acos", "Acosh", "Add",  "Asin",       "Asinh", "Atan",  "Atanh",
                         "Ceil", "Cos",  "Cosh",  "Div",  "Erf",        "Exp",   "Floor", "IsNaN",
                         "Log",  "Mul",  "Neg",   "Relu", "Reciprocal", "Round", "Sign",  "Sigmoid",
                         "Sin",  "Sinh", "Sqrt",  "Sub",  "Tan",        "Tanh",  "Where"}) {
    t[op] = direct;
  }
  for (const auto& [op, opcode] : renamed()) t[op] = direct;
  for (const char* op : {"Max", "Min", "Sum", "Mean"}) t[op] = variadic;
  t["Greater"] = [](OnnxCall& c) -> Results { return lt(c.input(1), c.input(0)); };
  t["GreaterOrEqual"] = [](OnnxCall& c) -> Results { return le(c.input(1), c.input(0)); };
  t["BitwiseNot"] = [](OnnxCall& c) -> Results { return -c.input() - 1.0; };
  t["Mod"] = [](OnnxCall& c) -> Results {
    return pointwise(c.flag("fmod") ? "fmod" : "remainder", c.inputs());
  };
  t["Cast"] = cast_to;
  t["CastLike"] = [](OnnxCall& c) -> Results { return convert(c, c.input(1).dtype()); };
  t.insert({{"Pow", pow},
            {"Clip", clip},
            {"IsInf", is_inf},
            {"BitShift", bit_shift},
            {"DequantizeLinear", dequantize},
            {"QuantizeLinear", quantize}});
  add_activations(t);
}

}  // namespace koila
