#include "compiler/import/compose/recurrent.h"

#include <algorithm>
#include <array>

#include "compiler/import/compose/indexing.h"
#include "compiler/import/compose/opaque.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

// Each step is some twenty nodes for the planner.
constexpr std::int64_t kMostStepsToPreferUnrolling = 128;

Expr sigmoid(Expr x) { return pointwise("sigmoid", {x}); }
Expr squash(Expr x) { return pointwise("tanh", {x}); }

Expr affine(Expr x, Expr weight, std::optional<Expr> bias) {
  const Expr y = matmul(x, transpose(weight, 0, 1));
  return bias ? y + *bias : y;
}

std::vector<Expr> gates_of(Expr packed, const Dims& order, int dim = -1) {
  const std::vector<Expr> parts =
      split(packed, dim, Shape(order.size(), floor_div(packed.size(dim), std::ssize(order))));
  std::vector<Expr> gates;
  for (const int place : order) gates.push_back(parts[place]);
  return gates;
}

RecurrentState lstm_step(Expr input, const Recurrence& layer, const RecurrentState& state) {
  const std::vector<Expr> gates =
      gates_of(input + affine(state.hidden, layer.state_weight, layer.state_bias), layer.gates);
  const auto open = [&](int gate, int peephole, Expr cell) {
    if (!layer.peepholes) return sigmoid(gates[gate]);
    return sigmoid(gates[gate] + gates_of(*layer.peepholes, {0, 1, 2})[peephole] * cell);
  };
  const Expr cell = open(1, 2, state.cell) * state.cell + open(0, 0, state.cell) * squash(gates[2]);
  const Expr hidden = open(3, 1, cell) * squash(cell);
  return {layer.projection ? affine(hidden, *layer.projection, {}) : hidden, cell};
}

Expr gru_step(Expr input, const Recurrence& layer, Expr hidden) {
  const auto from = [&](Expr state) {
    return gates_of(affine(state, layer.state_weight, layer.state_bias), layer.gates);
  };
  const std::vector<Expr> given = gates_of(input, layer.gates);
  const std::vector<Expr> held = from(hidden);
  const Expr reset = sigmoid(given[0] + held[0]);
  const Expr update = sigmoid(given[1] + held[1]);
  const Expr candidate =
      squash(given[2] + (layer.reset_after_product ? reset * held[2] : from(reset * hidden)[2]));
  return candidate + update * (hidden - candidate);
}

RecurrentState step(Expr input, const Recurrence& layer, const RecurrentState& state) {
  using Cell = Recurrence::Cell;
  if (layer.cell == Cell::lstm) return lstm_step(input, layer, state);
  if (layer.cell == Cell::gru) return {gru_step(input, layer, state.hidden), state.cell};
  const Expr total = input + affine(state.hidden, layer.state_weight, layer.state_bias);
  return {pointwise(layer.cell == Cell::relu ? "relu" : "tanh", {total}), state.cell};
}

/// The layer's weights as PyTorch has them.
std::vector<Expr> aten_weights(const Recurrence& layer) {
  std::vector<Expr> weights{layer.input_weight, layer.state_weight};
  if (layer.input_bias) weights.insert(weights.end(), {*layer.input_bias, *layer.state_bias});
  if (!std::ranges::is_sorted(layer.gates)) {
    for (Expr& weight : weights) weight = cat(gates_of(weight, layer.gates, 0), 0);
  }
  if (layer.projection) weights.push_back(*layer.projection);
  return weights;
}

/// LibTorch hands these tensors to oneDNN unchecked, which then writes past their ends.
void check_layer(Expr x, const Recurrence& layer, const RecurrentState& state) {
  const auto check = [&](std::string_view what, std::optional<Expr> given, const Shape& shape) {
    if (!given) return;
    if (given->dtype() != x.dtype() || given->rank() != std::ssize(shape) || product(shape) == 0)
      fail("its ", what, " is ", given->type(), ", where ", x.type(), " needs ", shape);
    for (int dim = 0; dim < given->rank(); ++dim)
      x.builder->require_equal(given->size(dim), shape[dim]);
  };
  const Size outputs = layer.state_weight.size(1);
  const Size units = layer.projection ? layer.projection->size(1) : outputs;
  const Size rows = units * std::max<std::int64_t>(std::ssize(layer.gates), 1);
  check("input", x, {x.size(0), x.size(1), layer.input_weight.size(1)});
  check("input weight", layer.input_weight, {rows, x.size(2)});
  check("state weight", layer.state_weight, {rows, outputs});
  check("input bias", layer.input_bias, {rows});
  check("state bias", layer.state_bias, {rows});
  check("projection", layer.projection, {outputs, units});
  check("first state", state.hidden, {x.size(1), outputs});
  if (layer.cell == Recurrence::Cell::lstm) check("first cell", state.cell, {x.size(1), units});
}

/// One call of LibTorch's layer, which is parallel in the batch and whole in time.
Expr recur_whole(Expr x, const Recurrence& layer, RecurrentState& state) {
  constexpr std::array kNames{"aten::rnn_tanh", "aten::rnn_relu", "aten::lstm", "aten::gru"};
  const bool lstm = layer.cell == Recurrence::Cell::lstm;
  check_layer(x, layer, state);
  const Expr hidden = unsqueeze(state.hidden, 0);
  const std::vector<Expr> weights = aten_weights(layer);
  Ints batch(lstm ? 3 : 2, 1);
  batch.insert(batch.end(), weights.size(), -1);
  batch.insert(batch.end(), lstm ? 3 : 2, 1);
  const auto ordered = [&](Expr steps) { return layer.reverse ? flip(steps, 0) : steps; };
  const std::vector<Expr> results =
      opaque(*x.builder, kNames.at(static_cast<std::size_t>(layer.cell)),
             {{"input", ordered(x)},
              {"hx", lstm ? OpaqueValue(std::vector{hidden, unsqueeze(state.cell, 0)}) : hidden},
              {"params", weights},
              {"has_biases", layer.input_bias.has_value()},
              {"num_layers", Size(1)},
              {"dropout", 0.0},
              {"train", true},  // or else a GPU has no gradient
              {"bidirectional", false},
              {"batch_first", false}},
             {batch});
  state = {squeeze(results[1], 0), squeeze(results.back(), 0)};
  return ordered(results[0]);
}

}  // namespace

Expr recur(Expr x, const Recurrence& layer, RecurrentState& state) {
  if (x.size(0).constant().value_or(INT64_MAX) > kMostStepsToPreferUnrolling && !layer.peepholes &&
      !layer.lengths && layer.reset_after_product) {
    return recur_whole(x, layer, state);
  }
  const std::vector<Expr> inputs = unstack(affine(x, layer.input_weight, layer.input_bias), 0);
  std::vector<Expr> outputs(inputs.size());
  for (std::int64_t i = 0; i < std::ssize(inputs); ++i) {
    const std::int64_t time = layer.reverse ? std::ssize(inputs) - 1 - i : i;
    RecurrentState next = step(inputs[time], layer, state);
    outputs[time] = next.hidden;
    if (layer.lengths) {
      const Expr live = unsqueeze(lt(scalar_like(*layer.lengths, Size(time)), *layer.lengths), 1);
      outputs[time] = where(live, next.hidden, scalar_like(x, 0));
      next = {where(live, next.hidden, state.hidden), where(live, next.cell, state.cell)};
    }
    state = next;
  }
  return stack(outputs, 0);
}

}  // namespace koila
