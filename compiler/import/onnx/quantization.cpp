// Quantised operators, in the QDQ, dynamic and QLinear forms.

#include "compiler/import/onnx/quantization.h"

#include <algorithm>
#include <cmath>

#include "compiler/import/compose/formulas.h"

namespace koila {
namespace {

constexpr double kWholeInFloat32 = 0x1p24;  // it has every integer up to here
constexpr std::int64_t kMostPartialProducts = 8;

/// The pointwise operator `op`, of x and each element's own value.
Expr by_group(std::string_view op, Expr x, Expr values, Granularity granularity) {
  if (product(values.shape()) == 1) return pointwise(op, {x, reshape(values, {})});
  const int dim = wrap_dim(granularity.axis, x.rank());
  const std::int64_t block = granularity.block;
  if (block <= 0) return pointwise(op, {x, along(values, dim, x.rank())});
  if (values.rank() != x.rank()) fail(values.type(), " does not suit blocks of ", x.type());
  if (x.size(dim) == values.size(dim) * block) {
    const Expr blocks = regroup(x, dim, dim + 1, {values.size(dim), block});
    return reshape(pointwise(op, {blocks, unsqueeze(values, dim + 1)}), x.shape());
  }
  Builder& builder = *x.builder;
  return pointwise(op,
                   {x, take(values, dim, arange(builder, x.size(dim)) / value_of(builder, block))});
}

std::optional<Expr> zero_point(OnnxCall& c, std::size_t i, DType dtype = DType::f32) {
  return c.has(i) ? std::optional(quantization_parameter(c, i, dtype)) : std::nullopt;
}

Granularity granularity_of(OnnxCall& c) {
  return {c.integer("axis", 1), c.integer("block_size", 0)};
}

Expr saturate(Expr x, int bits, bool is_signed) {
  const double count = std::ldexp(1.0, bits);
  const double low = is_signed ? -count / 2 : 0;
  return clamp(x, low, low + count - 1);
}

/// `steps` is a number over its scale.
Expr quantize_steps(Expr steps, std::optional<Expr> zero, DType dtype, Granularity how = {}) {
  if (dtype != DType::u8 && dtype != DType::i8 && dtype != DType::i16)
    fail("it cannot make ", dtype);
  Expr x = cast(pointwise("round", {steps}), DType::f32);
  if (zero) x = by_group("add", x, *zero, how);
  return cast(saturate(x, 8 * static_cast<int>(element_bytes(dtype)), dtype != DType::u8), dtype);
}

Results quantize_linear(OnnxCall& c) {
  const Granularity how = granularity_of(c);
  const Narrowing narrowing{c.flag("saturate", true)};
  const std::int64_t asked = c.integer("output_dtype", 0);
  const std::int64_t code = c.has(2) ? c.code(2) : asked != 0 ? asked : onnx_code(DType::u8);
  const std::int64_t given = c.integer("precision", 0);
  DType precision = given != 0 ? onnx_dtype(given) : c.numbers(1).dtype();
  if (!is_floating(precision)) precision = DType::f64;
  Expr steps =
      by_group("div", cast(c.input(), precision), quantization_parameter(c, 1, precision), how);
  const std::optional<Expr> zero = zero_point(c, 2);
  const EmulatedType* type = emulated_type(code);
  if (type == nullptr) return quantize_steps(steps, zero, onnx_dtype(code), how);
  if (type->bits > 16) fail("it cannot make ", type->name);

  const bool is_real = is_floating(type->carrier);
  steps = cast(is_real ? steps : pointwise("round", {steps}), DType::f32);
  if (zero) steps = by_group("add", steps, *zero, how);
  if (is_real) return narrow_to(steps, *type, narrowing);
  const bool is_signed = type->kind == EmulatedType::Kind::signed_integer;
  return Emulated{cast(saturate(steps, type->bits, is_signed), type->carrier), {type}};
}

Results dequantize_linear(OnnxCall& c) {
  const std::int64_t code = c.integer("output_dtype", 0);
  const DType dtype = code != 0 ? onnx_dtype(code) : c.numbers(1).dtype();
  if (!is_floating(dtype)) fail("it cannot make ", dtype);
  return cast(dequantize(c.numbers(0, DType::f32), quantization_parameter(c, 1), zero_point(c, 2),
                         granularity_of(c)),
              dtype);
}

struct DynamicRange {
  Expr scale;
  Expr zero;
};

/// ONNX's function body divides by 0 for a tensor of zeros, where onnxruntime takes a scale of 1.
DynamicRange range_of_all(Expr x) {
  const Expr zero = scalar_like(x, 0);
  const Expr low = pointwise("minimum", {reshape(extreme(x, all_dims(x), false), {}), zero});
  const Expr high = pointwise("maximum", {reshape(extreme(x, all_dims(x), true), {}), zero});
  const Expr scale = where(eq(low, high), scalar_like(x, 1), (high - low) / 255.0);
  return {scale, pointwise("round", {clamp(-low / scale, 0, 255)})};
}

Results dynamic_quantize_linear(OnnxCall& c) {
  const Expr x = cast(c.input(), DType::f32);
  const auto [scale, zero] = range_of_all(x);
  return std::vector{quantize_steps(x / scale, zero, DType::u8), scale, cast(zero, DType::u8)};
}

/// Of a vector, which lies along one of the last two dimensions.
Expr by_line(Expr values, int dim, int rank) {
  if (values.rank() != 1) return values;
  return values.size(0) == 1 ? reshape(values, {}) : along(values, dim, rank);
}

Expr product_at(OnnxCall& c, std::size_t a, std::size_t a_zero, std::size_t b, std::size_t b_zero) {
  return integer_product(centre(c.context, c.input(a), c.optional(a_zero), -2),
                         centre(c.context, c.input(b), c.optional(b_zero), -1));
}

Expr product_scale(OnnxCall& c, std::size_t a, std::size_t b) {
  return by_line(quantization_parameter(c, a), 0, 2) * by_line(quantization_parameter(c, b), 1, 2);
}

/// In float64, since the libraries may convolve by transforms, which round.
Expr integer_convolution(OnnxCall& c, std::size_t x_zero, std::size_t w, std::size_t w_zero) {
  const auto wide = [&](std::size_t i, std::size_t zero, int dim) {
    return cast(centre(c.context, c.input(i), c.optional(zero), dim).numbers, DType::f64);
  };
  const Expr y = c.apply("Conv", {wide(0, x_zero, 1), wide(w, w_zero, 0)});
  return cast(pointwise("round", {y}), DType::i32);
}

/// Quantises an integer sum, whose scale is `scale`, by the inputs from `y_scale` on.
Expr requantize(OnnxCall& c, Expr total, Expr scale, std::size_t y_scale) {
  const Expr ratio = scale / by_line(quantization_parameter(c, y_scale), 0, 2);
  return quantize_steps(cast(total, DType::f32) * ratio, zero_point(c, y_scale + 1),
                        c.input(c.has(y_scale + 1) ? y_scale + 1 : 0).dtype(), {.axis = -2});
}

Results linear_convolution(OnnxCall& c) {
  Expr total = integer_convolution(c, 2, 3, 5);
  if (c.has(8)) total = total + along(c.input(8), 1, total.rank());
  const Expr scale = quantization_parameter(c, 1) * quantization_parameter(c, 4);
  return requantize(c, total, along(scale, 1, total.rank()), 6);
}

Results linear_gemm(OnnxCall& c) {
  const auto matrix = [&](std::size_t i, std::string_view transposed, int dim) {
    const Expr x = c.flag(transposed) ? transpose(c.input(i), 0, 1) : c.input(i);
    return centre(c.context, x, c.optional(i + 2), dim);
  };
  Expr total = integer_product(matrix(0, "transA", -2), matrix(3, "transB", -1));
  if (c.has(6)) total = total + c.input(6);
  const Expr scale = product_scale(c, 1, 4) * c.number("alpha", 1);
  return c.has(7) ? requantize(c, total, scale, 7) : cast(total, DType::f32) * scale;
}

Results product_to_float(OnnxCall& c) {
  // The scales may come in either order, and a vector is always by column.
  const Expr scale =
      by_line(quantization_parameter(c, 2), 1, 2) * by_line(quantization_parameter(c, 3), 1, 2);
  const Expr y = cast(product_at(c, 0, 4, 1, 5), DType::f32) * scale;
  return cast(c.has(6) ? y + widened(c.input(6)) : y, c.input(2).dtype());
}

Results dynamic_matmul(OnnxCall& c) {
  const Expr y = dynamic_product(c.input(), centre(c.context, c.input(1), c.optional(3), -1),
                                 quantization_parameter(c, 2));
  return c.has(4) ? y + c.input(4) : y;
}

/// Input `i`, whose scale and zero point follow it.
Expr real_input(OnnxCall& c, std::size_t i) {
  return dequantize(c.numbers(i, DType::f32), quantization_parameter(c, i + 1),
                    zero_point(c, i + 2));
}

/// In the type of input `like`.
Expr quantized_result(OnnxCall& c, Expr y, std::size_t scale, std::size_t like = 0) {
  return quantize_steps(y / reshape(quantization_parameter(c, scale), {}), zero_point(c, scale + 1),
                        c.input(like).dtype());
}

/// The operator whose name follows "QLinear".
Results linear_unary(OnnxCall& c) {
  const bool channels_last = c.flag("channels_last");
  const Expr x = channels_last ? move_dim(real_input(c, 0), -1, 1) : real_input(c, 0);
  const Expr y = c.apply(c.node.op.substr(7), {x});
  return quantized_result(c, channels_last ? move_dim(y, 1, -1) : y, 3);
}

Results linear_softmax(OnnxCall& c) {
  const Expr x = real_input(c, 0);
  const int dim = c.axis(-1, x.rank());
  const Expr rows = c.integer("opset", 13) < 13 ? flatten(x, dim, x.rank()) : x;
  return quantized_result(c, reshape(softmax(rows, dim), x.shape()), 3);
}

Results linear_concat(OnnxCall& c) {
  std::vector<OnnxValue> parts;
  for (std::size_t i = 2; i < c.values.size(); i += 3) parts.emplace_back(real_input(c, i));
  return quantized_result(c, c.apply("Concat", parts), 0, 2);
}

void add_linear_forms(OnnxTable& t) {
  t["QLinearMatMul"] = [](OnnxCall& c) -> Results {
    return requantize(c, product_at(c, 0, 2, 3, 5), product_scale(c, 1, 4), 6);
  };
  t.insert({{"QLinearConv", linear_convolution},
            {"com.microsoft::QGemm", linear_gemm},
            {"com.microsoft::QLinearAveragePool", linear_unary},
            {"com.microsoft::QLinearGlobalAveragePool", linear_unary},
            {"com.microsoft::QLinearLeakyRelu", linear_unary},
            {"com.microsoft::QLinearSoftmax", linear_softmax},
            {"com.microsoft::QLinearConcat", linear_concat}});
  t["com.microsoft::QLinearSigmoid"] = [](OnnxCall& c) -> Results {
    return quantized_result(c, pointwise("sigmoid", {real_input(c, 0)}), 3);
  };
  t["com.microsoft::QLinearAdd"] = [](OnnxCall& c) -> Results {
    return quantized_result(c, real_input(c, 0) + real_input(c, 3), 6);
  };
  t["com.microsoft::QLinearMul"] = [](OnnxCall& c) -> Results {
    return quantized_result(c, real_input(c, 0) * real_input(c, 3), 6);
  };
  t["com.microsoft::QLinearWhere"] = [](OnnxCall& c) -> Results {
    return quantized_result(c, where(c.input(0), real_input(c, 1), real_input(c, 4)), 7, 1);
  };
}

}  // namespace

Expr quantization_parameter(OnnxCall& c, std::size_t i, DType dtype) {
  if (c.emulated(i) == nullptr) c.context.freeze(c.input(i));
  return c.numbers(i, dtype);
}

Expr dequantize(Expr x, Expr scale, std::optional<Expr> zero, Granularity granularity) {
  return by_group("mul", zero ? by_group("sub", x, *zero, granularity) : x, scale, granularity);
}

Centred centre(ImportContext& context, Expr x, std::optional<Expr> zero, int dim) {
  if ((x.dtype() != DType::u8 && x.dtype() != DType::i8) || (zero && zero->dtype() != x.dtype()))
    fail("it takes 8-bit integers with zero points of their type, not ", x.type());
  const Expr numbers = cast(x, DType::f32);
  if (!zero) return {numbers, x.dtype() == DType::u8 ? 255.0 : 128.0};
  const Leaf* leaf = context.leaf_of(*zero);
  const auto middle = static_cast<std::byte>(x.dtype() == DType::u8 ? 128 : 0);
  const bool is_symmetric = leaf != nullptr && leaf->role == Role::constant &&
                            std::ranges::count(leaf->data.bytes, middle) == product(zero->shape());
  return {numbers - by_line(cast(*zero, DType::f32), dim, x.rank()), is_symmetric ? 128.0 : 255.0};
}

Expr integer_product(const Centred& a, const Centred& b) {
  const Expr x = a.numbers;
  const Expr y = b.numbers;
  const int inner = y.rank() == 1 ? 0 : -2;
  x.builder->require_equal(x.size(-1), y.size(inner));
  // In any order, a sum of this many terms never rounds.
  const auto terms = static_cast<std::int64_t>(kWholeInFloat32 / (a.bound * b.bound));
  if (!provably_at_most(x.size(-1), terms * kMostPartialProducts))
    return cast(matmul(cast(x, DType::f64), cast(y, DType::f64)), DType::i32);
  const std::vector<Expr> left = split_every(x, -1, terms);
  const std::vector<Expr> right = split_every(y, inner, terms);
  Expr total = cast(matmul(left[0], right[0]), DType::i32);
  for (std::size_t i = 1; i < left.size(); ++i)
    total = total + cast(matmul(left[i], right[i]), DType::i32);
  return total;
}

Expr dynamic_product(Expr x, const Centred& weight, Expr weight_scale) {
  const auto [scale, zero] = range_of_all(x);
  const Expr steps = saturate(pointwise("round", {x / scale}) + zero, 8, false) - zero;
  return cast(integer_product({steps}, weight), DType::f32) * (scale * by_line(weight_scale, 1, 2));
}

void add_onnx_quantization(OnnxTable& t) {
  t.insert({{"QuantizeLinear", quantize_linear},
            {"DequantizeLinear", dequantize_linear},
            {"DynamicQuantizeLinear", dynamic_quantize_linear},
            {"com.microsoft::QuantizeLinear", quantize_linear},
            {"com.microsoft::DequantizeLinear", dequantize_linear},
            {"com.microsoft::DynamicQuantizeMatMul", dynamic_matmul},
            {"com.microsoft::MatMulIntegerToFloat", product_to_float}});
  t["MatMulInteger"] = [](OnnxCall& c) -> Results { return product_at(c, 0, 2, 1, 3); };
  t["ConvInteger"] = [](OnnxCall& c) -> Results { return integer_convolution(c, 2, 1, 3); };
  add_linear_forms(t);
}

}  // namespace koila
