// ATen's products, normalisations, dropout, attention and recurrent layers.

#include <cmath>
#include <limits>

#include "compiler/import/compose/einsum.h"
#include "compiler/import/compose/formulas.h"
#include "compiler/import/compose/indexing.h"
#include "compiler/import/compose/recurrent.h"
#include "compiler/import/torch/aten/call.h"

namespace koila {
namespace {

using R = AtenResult;

R linear(AtenCall& c) {
  const Expr y = matmul(c.x(), transpose(c.tensor("weight"), 0, -1));
  return c.has("bias") ? y + c.tensor("bias") : y;
}

R add_product(AtenCall& c) {
  const double alpha = c.number("alpha", 1);
  const double beta = c.number("beta", 1);
  const Expr term = c.x();
  // Models pass a small alpha so that a product which float16 cannot hold is never stored.
  const bool early = term.dtype() == DType::f16 && std::abs(alpha) < 1;
  Expr y = matmul(early ? c.tensor(c.at(1)) * alpha : c.tensor(c.at(1)), c.tensor(c.at(2)));
  if (alpha == 0) y = zeros_like(y);  // BLAS reads no operand whose factor is 0
  if (alpha != 1 && !early) y = y * alpha;
  return beta == 0 ? y : y + (beta == 1 ? term : term * beta);
}

/// The native forms of the normalisations also return the mean and the inverse deviation.
std::vector<Expr> with_statistics(AtenCall& c, Expr y, Expr x, const Dims& dims,
                                  const Shape& shape) {
  const Moments both = moments(cast(x, accumulator_type(x.dtype())), dims);
  const DType dtype = c.has("weight") ? c.tensor("weight").dtype() : y.dtype();
  return {y, reshape(cast(both.mean, dtype), shape),
          reshape(cast(rsqrt(both.variance + c.number("eps")), dtype), shape)};
}

BatchNorm batch_norm_of(AtenCall& c) {
  const auto vector = [&](std::string_view name, double absent) {
    return c.has(name) ? c.tensor(name) : full(c.context, {c.x().size(1)}, c.x().dtype(), absent);
  };
  return {vector("weight", 1),      vector("bias", 0), vector("running_mean", 0),
          vector("running_var", 1), c.number("eps"),   c.number("momentum")};
}

R batch_normalization(AtenCall& c) {
  const Expr x = c.x();
  const BatchNorm layer = batch_norm_of(c);
  const bool training = c.flag("training");
  // With no running statistics, a layer uses the batch's in eval mode too.
  const Expr y = c.has("running_mean") ? c.context.batch_norm(x, layer, training).y
                                       : batch_norm(x, layer, Statistics::batch).y;
  if (c.op == "batch_norm") return y;
  Dims others = all_dims(x);
  others.erase(others.begin() + 1);
  std::vector<Expr> results = with_statistics(c, y, detach(x), others, {x.size(1)});
  for (std::size_t i = 1; !training && i < 3; ++i) results[i] = narrow(results[i], 0, 0, 0);
  AtenValue all = R(results).value;
  // The functional form hands back the running statistics, whose update is recorded already.
  for (const char* name : {"running_mean", "running_var"})
    items_of(all).items.push_back(c.get(name));
  return all;
}

Dims last_dims(AtenCall& c) {
  const Shape sizes = c.sizes("normalized_shape");
  const int first = c.x().rank() - static_cast<int>(sizes.size());
  if (first < 0) fail(c.x().type(), " does not end in ", sizes);
  return dims_between(first, c.x().rank());
}

R layer_normalization(AtenCall& c) {
  const Expr y = normalize(c.x(), last_dims(c), c.optional("weight"), c.optional("bias"),
                           c.number("eps", 1e-5));
  if (c.op == "layer_norm") return y;
  Shape shape = y.shape();
  for (const int dim : last_dims(c)) shape[dim] = 1;
  return with_statistics(c, y, detach(c.x()), last_dims(c), shape);
}

R instance_normalization(AtenCall& c) {
  const Expr x = c.x();
  const double momentum = c.number("momentum");
  const bool own = c.flag("use_input_stats");
  if (c.has("running_mean") && (!own || c.context.options().inference))
    return batch_norm(x, batch_norm_of(c), Statistics::frozen).y;
  if (c.has("running_mean")) {
    const Moments each = moments(x, dims_between(2, x.rank()));
    const Expr count = scalar_like(x, product(part_of(x.shape(), 2, x.rank())));
    const auto update = [&](std::string_view name, Expr now) {
      const Expr next =
          c.tensor(name) * (1 - momentum) + reshape(mean(now, {0}), {x.size(1)}) * momentum;
      const auto* running = c.get(name).as<std::shared_ptr<AtenTensor>>();
      if (running != nullptr) (*running)->write(c.context, detach(next));
    };
    update("running_mean", each.mean);
    update("running_var", each.variance * count / (count - 1.0));
  }
  return group_norm(x, x.size(1), c.optional("weight"), c.optional("bias"), c.number("eps"));
}

R rms_normalization(AtenCall& c) {
  const double usual = c.x().dtype() == DType::f64 ? std::numeric_limits<double>::epsilon()
                                                   : std::numeric_limits<float>::epsilon();
  return rms_norm(c.x(), last_dims(c), c.number("eps", usual), c.optional("weight"));
}

R drop(AtenCall& c) {
  const Expr x = c.x();
  Expr target = x;
  if (c.op == "feature_dropout") {
    Shape shape = part_of(x.shape(), 0, 2);
    shape.resize(x.rank(), 1);
    target = full(c.context, shape, x.dtype(), 1);
  }
  const auto [y, mask] = c.context.dropout(target, c.number("p"), c.flag("train", true));
  if (c.op == "native_dropout") return std::vector{y, mask};
  if (y.id == target.id) return c.at(0);
  return c.op == "dropout" ? y : x * y;
}

/// The weights of one direction of one layer, which `next` is moved past.
Recurrence recurrence(AtenCall& c, std::span<const Expr>& next, std::size_t count) {
  using Cell = Recurrence::Cell;
  const bool biased = c.flag("has_biases");
  if (count < (biased ? 4 : 2)) fail("it has too few weights");
  Recurrence layer{c.op == "rnn_relu" ? Cell::relu : Cell::tanh, {}, next[0], next[1]};
  if (c.op == "lstm") layer = {Cell::lstm, {0, 1, 2, 3}, next[0], next[1]};
  if (c.op == "gru") layer = {Cell::gru, {0, 1, 2}, next[0], next[1]};
  if (biased) {
    layer.input_bias = next[2];
    layer.state_bias = next[3];
  }
  if (count % 2 == 1) layer.projection = next[count - 1];
  next = next.subspan(count);
  return layer;
}

R recurrent(AtenCall& c) {
  if (c.has("batch_sizes")) fail("packed sequences are not supported");
  const int directions = c.flag("bidirectional") ? 2 : 1;
  const std::int64_t layers = step_count(c.context, c.integer("num_layers"));
  const std::vector<Expr> weights = c.tensors(c.get("params"));
  const std::vector<Expr> initial =
      c.op == "lstm" ? c.tensors(c.get("hx")) : std::vector{c.tensor("hx")};
  if (layers < 1 || initial.empty()) fail("it lacks layers or a first state");
  const auto swapped = [&](Expr x) { return c.flag("batch_first") ? transpose(x, 0, 1) : x; };
  Expr x = swapped(c.x());
  std::span<const Expr> next = weights;
  std::vector<Expr> hidden;
  std::vector<Expr> cells;
  for (std::int64_t depth = 0; depth < layers; ++depth) {
    std::vector<Expr> outputs;
    for (int direction = 0; direction < directions; ++direction) {
      Recurrence layer = recurrence(c, next, weights.size() / (layers * directions));
      layer.reverse = direction == 1;
      RecurrentState state{select(initial[0], 0, std::ssize(hidden)),
                           select(initial.back(), 0, std::ssize(hidden))};
      outputs.push_back(recur(x, layer, state));
      hidden.push_back(state.hidden);
      cells.push_back(state.cell);
    }
    x = c.context
            .dropout(cat(outputs, 2), c.number("dropout"), c.flag("train") && depth + 1 < layers)
            .first;
  }
  return std::vector{swapped(x), stack(hidden, 0), stack(cells, 0)};
}

}  // namespace

void add_aten_layers(AtenTable& t) {
  t.add("linear", linear);
  t.add("matmul mm bmm mv dot", [](AtenCall& c) -> R { return matmul(c.x(), c.tensor(c.at(1))); });
  t.add("addmm baddbmm addmv", add_product);
  t.add("outer", [](AtenCall& c) -> R {
    const std::vector<Expr> x = c.promoted({c.at(0), c.at(1)});
    return unsqueeze(x[0], 1) * x[1];
  });
  t.add("einsum", [](AtenCall& c) -> R {
    c.ignore("path");  // an order for the products
    const std::vector<AtenValue>& operands = items_of(c.get("tensors")).items;
    const std::string equation = c.text("equation", "");
    const Expr y = einsum(equation, c.promoted(operands));
    const bool is_view =
        operands.size() == 1 && label_count(equation, c.tensor(operands[0])) == y.rank();
    return is_view ? view_of(c, operands[0], y) : R(y).value;
  });
  t.add(
      "batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training "
      "_native_batch_norm_legit_functional",
      batch_normalization);
  t.add("layer_norm native_layer_norm", layer_normalization);
  t.add("instance_norm", instance_normalization);
  t.add("rms_norm", rms_normalization);
  t.add("group_norm", [](AtenCall& c) -> R {
    return group_norm(c.x(), c.integer("num_groups"), c.optional("weight"), c.optional("bias"),
                      c.number("eps", 1e-5));
  });
  t.add("native_group_norm", [](AtenCall& c) -> R {
    for (const char* size : {"N", "C", "HxW"}) c.ignore(size);
    const Expr y = group_norm(c.x(), c.integer("group"), c.optional("weight"), c.optional("bias"),
                              c.number("eps"));
    const Shape shape{y.size(0), c.integer("group")};
    const Expr grouped = regroup(c.x(), 1, 2, {shape[1], floor_div(y.size(1), shape[1])});
    return with_statistics(c, y, grouped, dims_between(2, grouped.rank()), shape);
  });
  t.add_wide("_weight_norm", [](AtenCall& c) -> R {
    Dims others = all_dims(c.x());
    if (c.integer("dim", 0) != -1) std::erase(others, c.dim("dim", 0));
    return c.x() * (c.tensor("g") / norm(c.x(), others, 2));
  });
  t.add("dropout feature_dropout native_dropout", drop);
  t.add("lstm gru rnn_tanh rnn_relu", recurrent);
}

}  // namespace koila
