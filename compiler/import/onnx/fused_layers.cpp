// The layers that onnxruntime's optimiser fuses, spelled out again for Koila's own fusion.

#include "compiler/import/compose/formulas.h"
#include "compiler/import/onnx/quantization.h"

namespace koila {
namespace {

Expr plus_input(OnnxCall& c, Expr x, std::size_t i) { return c.has(i) ? x + c.input(i) : x; }

Results simplified_layer_norm(OnnxCall& c) { return c.apply("RMSNormalization", c.values); }

/// Its middle outputs are statistics that onnxruntime leaves unset.
Results skip_layer_norm(OnnxCall& c) {
  const bool simplified = c.node.op == "SkipSimplifiedLayerNormalization";
  const Expr total = plus_input(c, c.input(0) + c.input(1), simplified ? 3 : 4);
  const double epsilon = c.number("epsilon", 1e-12);
  const Expr y = simplified ? rms_norm(total, {-1}, epsilon, c.input(2))
                            : normalize(total, {-1}, c.input(2), c.optional(3), epsilon);
  return Results(std::vector<OnnxValue>{y, {}, {}, total});
}

Results embed_layer_norm(OnnxCall& c) {
  c.ignore("mask_index_type");
  const bool quantized = c.node.op == "QEmbedLayerNormalization";
  // The scales of inputs 2 to 6 follow the mask, and then come their zero points.
  const auto real = [&](Expr x, std::size_t i) {
    if (!quantized) return x;
    return dequantize(cast(x, DType::f32), quantization_parameter(c, i + 6),
                      quantization_parameter(c, i + 11));
  };
  const auto rows = [&](std::size_t table, Expr ids) {
    return real(take(c.input(table), 0, cast(ids, DType::i64)), table);
  };
  const Expr ids = c.input(0);
  Expr total = rows(2, ids) + rows(3, !quantized && c.has(8) ? c.input(8) : positions(ids, 1));
  if (c.has(1)) total = total + rows(4, c.input(1));
  const Expr y =
      normalize(total, {-1}, real(c.input(5), 5), real(c.input(6), 6), c.number("epsilon", 1e-12));
  const Expr mask = c.has(7) ? c.input(7) : zeros_like(ids);
  const Expr lengths = sum(cast(eq(mask, scalar_like(mask, 1)), DType::i32), {1});
  return std::vector{y, squeeze(lengths, 1), total};
}

/// `settings` are the activation's attributes, in ONNX's order.
Expr fused_activation(OnnxCall& c, Expr x, std::vector<double> settings) {
  const std::string name = c.text("activation", "");
  const auto setting = [&](std::size_t i) {
    if (i >= settings.size()) fail("it lacks a parameter of its ", name);
    return settings[i];
  };
  if (name.empty()) return x;
  if (name == "Relu") return pointwise("relu", {x});
  if (name == "Sigmoid") return pointwise("sigmoid", {x});
  if (name == "Tanh") return pointwise("tanh", {x});
  if (name == "Softplus") return softplus(x);
  if (name == "Softsign") return x / (abs(x) + 1.0);
  if (name == "LeakyRelu") return leaky_relu(x, scalar_like(x, setting(0)));
  if (name == "Elu") return elu(x, setting(0));
  if (name == "Clip") return clamp(x, setting(0), setting(1));
  if (name == "HardSigmoid") return hard_sigmoid(x, setting(0), setting(1));
  fail("the activation ", name, " is not supported");
}

Results fused_conv(OnnxCall& c) {
  const auto* settings = c.find<std::vector<double>>("activation_params");
  return fused_activation(c, plus_input(c, c.apply("Conv", c.values), 3),
                          settings != nullptr ? *settings : std::vector<double>());
}

Results fused_gemm(OnnxCall& c) {
  std::vector<double> settings;
  for (const char* name : {"activation_alpha", "activation_beta"}) {
    if (const auto* setting = c.find<double>(name)) settings.push_back(*setting);
  }
  return fused_activation(c, c.apply("Gemm", c.values), settings);
}

Results fused_matmul(OnnxCall& c) {
  const auto operand = [&](std::size_t i, const std::string& name) {
    Expr x = c.input(i);
    if (c.flag("transBatch" + name)) x = move_dim(x, 0, -2);
    return c.flag("trans" + name) && x.rank() > 1 ? transpose(x, -1, -2) : x;
  };
  return matmul(operand(0, "A"), operand(1, "B")) * c.number("alpha", 1);
}

Results fused_group_norm(OnnxCall& c) {
  const bool channels_last = c.flag("channels_last", true);
  const Expr x = channels_last ? move_dim(c.input(), -1, 1) : c.input();
  Expr y = group_norm(x, c.get<std::int64_t>("groups"), c.input(1), c.input(2),
                      c.number("epsilon", 1e-5));
  if (c.flag("activation")) y = y * pointwise("sigmoid", {y});
  return channels_last ? move_dim(y, 1, -1) : y;
}

void add_fused_activations(OnnxTable& t) {
  t["com.microsoft::Gelu"] = [](OnnxCall& c) -> Results { return pointwise("gelu", {c.input()}); };
  t["com.microsoft::BiasGelu"] = [](OnnxCall& c) -> Results {
    return pointwise("gelu", {c.input(0) + c.input(1)});
  };
  t["com.microsoft::FastGelu"] = [](OnnxCall& c) -> Results {
    return pointwise("gelu_tanh", {plus_input(c, c.input(), 1)});
  };
  t["com.microsoft::QuickGelu"] = [](OnnxCall& c) -> Results {
    return c.input() * pointwise("sigmoid", {c.input() * c.number("alpha", 1.702)});
  };
  t["com.microsoft::BiasSplitGelu"] = [](OnnxCall& c) -> Results {
    const Expr x = c.input(0) + c.input(1);
    const std::vector<Expr> halves = split(x, -1, Shape(2, floor_div(x.size(-1), 2)));
    return halves[0] * pointwise("gelu", {halves[1]});
  };
  t["com.microsoft::BiasAdd"] = [](OnnxCall& c) -> Results {
    return c.input(0) + c.input(1) + c.input(2);
  };
}

}  // namespace

void add_onnx_fused_layers(OnnxTable& t) {
  t.insert({{"SimplifiedLayerNormalization", simplified_layer_norm},
            {"com.microsoft::SkipLayerNormalization", skip_layer_norm},
            {"com.microsoft::SkipSimplifiedLayerNormalization", skip_layer_norm},
            {"com.microsoft::EmbedLayerNormalization", embed_layer_norm},
            {"com.microsoft::QEmbedLayerNormalization", embed_layer_norm},
            {"com.microsoft::GroupNorm", fused_group_norm},
            {"com.microsoft::FusedConv", fused_conv},
            {"com.microsoft::FusedGemm", fused_gemm},
            {"com.microsoft::FusedMatMul", fused_matmul}});
  add_fused_activations(t);
}

}  // namespace koila
