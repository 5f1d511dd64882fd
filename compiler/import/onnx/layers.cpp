// ONNX's products, normalisations, losses and recurrent layers.

#include <array>

#include "compiler/import/compose/einsum.h"
#include "compiler/import/compose/formulas.h"
#include "compiler/import/compose/indexing.h"
#include "compiler/import/compose/opaque.h"
#include "compiler/import/compose/recurrent.h"
#include "compiler/import/onnx/quantization.h"

namespace koila {
namespace {

Results gemm(OnnxCall& c) {
  const auto matrix = [&](std::size_t i, std::string_view transposed) {
    if (c.input(i).rank() != 2) fail("it takes matrices, not ", c.input(i).type());
    return c.flag(transposed) ? transpose(c.input(i), 0, 1) : c.input(i);
  };
  const auto scaled = [](Expr x, double factor) { return factor == 1 ? x : x * factor; };
  const Expr a = matrix(0, "transA");
  const Expr y = scaled(matmul(a, matrix(1, "transB")), c.number("alpha", 1));
  const double beta = c.number("beta", 1);
  return c.has(2) ? y + scaled(c.input(2), beta) : y;
}

Results batch_normalization(OnnxCall& c) {
  if (!c.flag("spatial", true)) fail("spatial = 0 is not supported");
  const bool training = c.flag("training_mode", c.opset < 14 && c.node.outputs.size() > 1);
  const BatchNorm layer{c.input(1),
                        c.input(2),
                        c.input(3),
                        c.input(4),
                        c.number("epsilon", 1e-5),
                        1 - c.number("momentum", 0.9),
                        c.from_pytorch};
  const BatchNormResult result = c.context.batch_norm(c.input(), layer, training);
  Results results(std::vector{result.y, result.running_mean, result.running_variance});
  results.values.resize(5);  // old opsets' saved statistics, which have no defined meaning
  return results;
}

Dims last_dims(OnnxCall& c) {
  c.ignore("stash_type");  // statistics are always in float32 or better
  return dims_between(c.axis(-1, c.input().rank()), c.input().rank());
}

Results layer_normalization(OnnxCall& c) {
  const Expr x = c.input();
  const Dims dims = last_dims(c);
  const double epsilon = c.number("epsilon", 1e-5);
  const Expr y = normalize(x, dims, c.optional(1), c.optional(2), epsilon);
  if (c.node.outputs.size() == 1) return y;
  const Moments statistics = moments(cast(x, DType::f32), dims);
  return std::vector{y, statistics.mean, rsqrt(statistics.variance + epsilon)};
}

Results group_normalization(OnnxCall& c) {
  c.ignore("stash_type");
  const Expr x = c.input();
  const Size groups = c.integer("num_groups", 0);
  // Opset 18 has a scale and a bias for each group, and later ones for each channel.
  const auto per_channel = [&](Expr v) {
    if (v.size(0) != groups || groups == 0) return v;
    return tile(unsqueeze(v, 1), {1, floor_div(x.size(1), groups)});
  };
  return group_norm(x, groups, per_channel(c.input(1)), per_channel(c.input(2)),
                    c.number("epsilon", 1e-5));
}

Results drop(OnnxCall& c) {
  c.ignore("seed");
  const double ratio = c.has(1) ? c.context.number(c.input(1)) : c.number("ratio", 0.5);
  // PyTorch gives no mode before opset 12, or inside attention, and then means that it drops.
  const bool training = c.has(2) ? c.context.number(c.input(2)) != 0 : c.from_pytorch;
  const auto [y, mask] = c.context.dropout(c.input(), ratio, training);
  return std::vector{y, c.opset < 10 ? cast(mask, y.dtype()) : mask};
}

Results class_loss(OnnxCall& c) {
  ClassLoss loss{c.optional(2)};
  if (c.has(2)) c.context.freeze(c.input(2));
  if (const auto* index = c.find<std::int64_t>("ignore_index")) loss.ignore_index = *index;
  loss.reduction = std::array{Reduction::mean, Reduction::sum,
                              Reduction::none}[c.choice("reduction", {"mean", "sum", "none"})];
  // A sum may have been divided by a batch size of 1, which leaves no trace.
  if (loss.reduction != Reduction::sum) c.context.pools_batch();
  if (c.node.op == "NegativeLogLikelihoodLoss") return nll_loss(c.input(0), c.input(1), loss);
  return std::vector{cross_entropy(c.input(0), c.input(1), loss), log_softmax(c.input(), 1)};
}

Recurrence recurrence(OnnxCall& c, int direction, bool reverse) {
  using Cell = Recurrence::Cell;
  const auto own = [&](std::size_t i) { return select(c.input(i), 0, direction); };
  Recurrence layer{Cell::tanh, {}, own(1), own(2)};
  std::vector<std::string> usual{"Tanh"};
  if (c.node.op == "LSTM") {
    layer = {Cell::lstm, {0, 2, 3, 1}, own(1), own(2)};
    usual = {"Sigmoid", "Tanh", "Tanh"};
    if (c.has(7)) layer.peepholes = own(7);
    if (c.flag("input_forget")) fail("input_forget = 1 is not supported");
  } else if (c.node.op == "GRU") {
    layer = {Cell::gru, {1, 0, 2}, own(1), own(2)};
    usual = {"Sigmoid", "Tanh"};
    layer.reset_after_product = c.flag("linear_before_reset");
  }
  if (const auto* given = c.find<std::vector<std::string>>("activations")) {
    for (std::size_t i = 0; i < usual.size(); ++i) {
      const std::size_t at = direction * usual.size() + i;
      if (at >= given->size() || (*given)[at] == usual[i]) continue;
      if (usual.size() > 1 || (*given)[at] != "Relu")
        fail("the activation ", (*given)[at], " is not supported");
      layer.cell = Cell::relu;
    }
  }
  if (c.has(3)) {
    const Size half = layer.input_weight.size(0);
    const std::vector<Expr> biases = split(own(3), 0, {half, half});
    layer.input_bias = biases[0];
    layer.state_bias = biases[1];
  }
  layer.lengths = c.optional(4);
  layer.reverse = reverse;
  return layer;
}

/// `recur`, for weights that are integers, and transposed. Their scales and zero points come last.
Expr recur_quantized(OnnxCall& c, int direction, bool reverse, Expr x, RecurrentState& state) {
  if (c.has(4) || c.has(7) || c.flag("input_forget"))
    fail("sequence_lens, peepholes and input_forget are not supported");
  const auto own = [&](Expr both) { return select(both, 0, direction); };
  const auto weight = [&](std::size_t i, std::size_t zero) {
    return centre(c.context, own(c.input(i)), own(c.input(zero)), -1);
  };
  const auto ordered = [&](Expr steps) { return reverse ? flip(steps, 0) : steps; };
  Expr gates = dynamic_product(ordered(x), weight(1, 9), own(quantization_parameter(c, 8)));
  if (c.has(3)) gates = gates + sum(reshape(own(c.input(3)), {2, gates.size(2)}), {0});
  const Expr scales = broadcast_to(own(quantization_parameter(c, 10)), {gates.size(2)});
  const std::vector<Expr> results = c.context.nodes(
      "koila::quantized_lstm", {gates, weight(2, 11).numbers, scales, state.hidden, state.cell});
  state = {select(results[0], 0, -1), results[1]};
  return ordered(results[0]);
}

Results recurrent(OnnxCall& c) {
  c.ignore("hidden_size");
  const bool quantized = c.node.op == "DynamicQuantizeLSTM";
  const bool batch_first = c.flag("layout");
  const std::size_t way = c.choice("direction", {"forward", "reverse", "bidirectional"});
  const auto swapped = [&](Expr x) { return batch_first ? transpose(x, 0, 1) : x; };
  const Expr x = swapped(c.input());
  std::vector<Expr> outputs;
  std::vector<Expr> hidden;
  std::vector<Expr> cells;
  for (int direction = 0; direction < (way == 2 ? 2 : 1); ++direction) {
    const bool reverse = way == 1 || direction == 1;
    const Size units = c.input(2).size(quantized ? 1 : 2);
    const auto initial = [&](std::size_t i) {
      return c.has(i) ? select(swapped(c.input(i)), 0, direction)
                      : full(c.context, {x.size(1), units}, x.dtype(), 0);
    };
    RecurrentState state{initial(5), initial(6)};
    outputs.push_back(quantized ? recur_quantized(c, direction, reverse, x, state)
                                : recur(x, recurrence(c, direction, reverse), state));
    hidden.push_back(state.hidden);
    cells.push_back(state.cell);
  }
  const Expr y = stack(outputs, 1);
  return std::vector{batch_first ? move_dim(y, 2, 0) : y, swapped(stack(hidden, 0)),
                     swapped(stack(cells, 0))};
}

}  // namespace

void add_onnx_layers(OnnxTable& t) {
  t.insert({{"Gemm", gemm},
            {"BatchNormalization", batch_normalization},
            {"LayerNormalization", layer_normalization},
            {"GroupNormalization", group_normalization},
            {"Dropout", drop},
            {"SoftmaxCrossEntropyLoss", class_loss},
            {"NegativeLogLikelihoodLoss", class_loss},
            {"LSTM", recurrent},
            {"com.microsoft::DynamicQuantizeLSTM", recurrent},
            {"GRU", recurrent},
            {"RNN", recurrent}});
  t["MatMul"] = [](OnnxCall& c) -> Results { return matmul(c.input(0), c.input(1)); };
  t["Det"] = [](OnnxCall& c) -> Results {
    return opaque(c.context, "aten::linalg_det", {{"A", c.input()}});
  };
  t["Einsum"] = [](OnnxCall& c) -> Results {
    return einsum(c.get<std::string>("equation"), c.inputs());
  };
  t["InstanceNormalization"] = [](OnnxCall& c) -> Results {
    return group_norm(c.input(), c.input().size(1), c.input(1), c.input(2),
                      c.number("epsilon", 1e-5));
  };
  t["RMSNormalization"] = [](OnnxCall& c) -> Results {
    const Expr y = rms_norm(c.input(), last_dims(c), c.number("epsilon", 1e-5));
    return cast(y, c.input(1).dtype()) * c.input(1);
  };
}

}  // namespace koila
