// ONNX's elementwise operators.

#include <algorithm>
#include <cctype>

#include "compiler/import/compose/aten_codes.h"
#include "compiler/import/compose/formulas.h"
#include "compiler/import/compose/opaque.h"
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
  const Expr exponent = c.numbers(1);
  const DType dtype =
      is_floating(x.dtype()) || !is_floating(exponent.dtype()) ? x.dtype() : DType::f64;
  return cast(pointwise("pow", {cast(x, dtype), c.numbers(1, dtype)}), x.dtype());
}

Results convert(OnnxCall& c, std::int64_t code) {
  const Narrowing how{c.flag("saturate", true), static_cast<Narrowing::Rounding>(c.choice(
                                                    "round_mode", {"up", "down", "nearest"}))};
  const EmulatedType* type = emulated_type(code);
  if (type == nullptr) return c.numbers(0, onnx_dtype(code));
  const bool is_uint64 = c.emulated(0) != nullptr && c.emulated(0)->bits == 64;
  return narrow_to(
      is_uint64 && is_floating(type->carrier) ? c.numbers(0, DType::f64) : c.numbers(0), *type,
      how);
}

Results cast_to(OnnxCall& c) {
  // Where it promotes an operand, the legacy exporter writes PyTorch's number for bfloat16, which
  // is ONNX's for a complex type. ONNX has no cast to a complex type.
  constexpr std::int64_t kPyTorchBfloat16 = 15;
  const std::int64_t code = c.get<std::int64_t>("to");
  if (!c.from_pytorch || code != kPyTorchBfloat16) return convert(c, code);
  c.context.note("the exporter wrote a cast to bfloat16 as one to COMPLEX128; read it as bfloat16");
  return convert(c, onnx_code(DType::bf16));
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
  const EmulatedType* type = c.emulated(0);
  if (type == nullptr && c.input().dtype() != DType::u8)
    fail("it takes unsigned integers, not ", c.input().type());
  const Expr x = c.numbers(0, DType::i64);
  const Expr asked = c.numbers(1, DType::i64);
  const Expr places = clamp(asked, 0, 63);
  const Expr factor = pointwise("pow", {value_of(c.context, 2), places});
  const bool left = c.choice("direction", {"LEFT", "RIGHT"}) == 0;
  const Expr y =
      where(eq(places, asked), left ? x * factor : divide_unsigned(x, factor), scalar_like(x, 0));
  return type != nullptr ? Results(narrow_to(y, *type)) : cast(y, DType::u8);
}

Results bit_cast(OnnxCall& c) {
  const EmulatedType* to = emulated_type(c.get<std::int64_t>("to"));
  const auto held_as = [](const EmulatedType& type) {
    if (type.bits <= 8) fail("the element type ", type.name, " is not supported there");
    return type.bits == 16 ? DType::i16 : type.bits == 32 ? DType::i32 : DType::i64;
  };
  Expr x = c.emulated(0) != nullptr ? c.numbers(0, held_as(*c.emulated(0))) : c.input();
  const DType dtype = to != nullptr ? held_as(*to) : onnx_dtype(c.get<std::int64_t>("to"));
  if (element_bytes(dtype) != element_bytes(x.dtype()))
    fail(x.type(), " is not as wide as ", dtype);
  if (dtype != x.dtype() && (is_floating(dtype) || is_floating(x.dtype()))) {
    std::vector<Ints> splits;
    for (const int dim : all_dims(x)) splits.push_back({dim, dim});
    x = opaque(c.context, "aten::view_copy",
               {{"self", detach(x)}, {"dtype", Size(aten_code(dtype))}}, splits)[0];
  }
  return to != nullptr ? Results(narrow_to(x, *to)) : cast(x, dtype);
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
  t["CastLike"] = [](OnnxCall& c) -> Results { return convert(c, c.code(1)); };
  t.insert({{"Pow", pow},
            {"Clip", clip},
            {"IsInf", is_inf},
            {"BitShift", bit_shift},
            {"BitCast", bit_cast}});
  add_activations(t);
}

}  // namespace koila
