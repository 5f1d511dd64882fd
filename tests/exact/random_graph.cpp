#include "tests/exact/random_graph.h"

#include <algorithm>
#include <numbers>
#include <random>

#include "compiler/ir/operator.h"
#include "compiler/ops/layers.h"

namespace koila {
namespace {

class Generator {
 public:
  Generator(std::uint32_t seed, DType dtype) : random_(seed), dtype_(dtype) {}

  Graph run() {
    graph_.hints = {{"N", 4 + below(4)}, {"T", 4 + below(3)}};
    const Size batch = Symbol("N");
    Expr x = input("x", {dtype_, {batch, Symbol("T"), 4}});
    if (below(4) == 0) x = x * take(weight({3, 4}), 0, input("tokens", i64({batch, Symbol("T")})));
    for (int layers = 2 + below(7); layers > 0; --layers) {
      builder_.set_source(concat("layer", layers));
      earlier_.push_back(x);
      x = below(3) == 0 ? mix(x) : (below(3) == 0 ? move(x) : transform(x));
    }
    finish(linear(x));
    return std::move(graph_);
  }

 private:
  int below(int count) { return static_cast<int>(random_() % static_cast<unsigned>(count)); }

  Expr input(const std::string& name, const Type& type) {
    const Expr x = builder_.leaf(Role::input, name, type);
    graph_.leaves.back().batch_axis = 0;
    return x;
  }

  Expr leaf(Role role, const Shape& shape) {
    return builder_.leaf(role, concat("w", graph_.leaves.size()), {dtype_, shape});
  }

  /// Half of the time a weight is used again, where one fits.
  Expr weight(const Shape& shape) {
    const auto same = std::ranges::find(weights_, shape, &Expr::shape);
    return same != weights_.end() && below(2) == 0
               ? *same
               : weights_.emplace_back(leaf(Role::parameter, shape));
  }

  /// Every value is [A, B, C], and C is a number.
  Expr linear(Expr x) {
    const Size width = 3 + below(3);
    const Expr w =
        below(2) == 0 ? weight({x.size(2), width}) : transpose(weight({width, x.size(2)}), 0, 1);
    return pointwise("tanh", {matmul(x * 0.4, w) + weight({width})});
  }

  Expr convolve(Expr x) {
    const int kernel = 1 + below(3);
    const Window window{{1 + below(2)}, {kernel - 1}, {1}};
    const Expr channels = transpose(x, 1, 2);
    return transpose(below(2) == 0
                         ? conv(channels, weight({3, x.size(2), kernel}), weight({3}), window, 1)
                         : conv_transpose(channels, weight({x.size(2), 3, 2}), {}, {{1}, {0}, {1}},
                                          1, {0}),
                     1, 2) *
           0.3;
  }

  Expr transform(Expr x) {
    const auto same = std::ranges::find(earlier_, x.shape(), &Expr::shape);
    switch (below(9)) {
      case 0:
        return x + *same;
      case 1:
        return x * pointwise("sigmoid", {*same});
      case 2:
        return x * (pointwise("erf", {x / std::numbers::sqrt2}) + 1.0) * 0.5;
      case 3:
        return normalize(x, {2}, weight({x.size(2)}), weight({x.size(2)}), 0.1);
      case 4:
        return matmul(softmax(matmul(linear_like(x), transpose(x, 1, 2)), 2), x);
      case 5:
        return dropout(x, 0.3).first;
      case 6:
        return convolve(x);
      default:
        return linear(x);
    }
  }

  Expr linear_like(Expr x) { return matmul(x * 0.3, weight({x.size(2), x.size(2)})); }

  Expr move(Expr x) {
    const Size rows = x.size(0) * x.size(1);
    switch (below(5)) {
      case 0:
        return reshape(linear_like(reshape(x, {rows, 1, x.size(2)})), x.shape());
      case 1:
        return cat({x, linear(x)}, 2);
      case 2:
        return narrow(pad(x, 1, 1, 0), 1, 0, x.size(1)) + x;
      case 3:
        return reshape(x, {x.size(1), x.size(0), x.size(2)});
      default:
        return transpose(x, 0, 1);
    }
  }

  Expr batch_normalize(Expr x) {
    const Shape channels{x.size(2)};
    const BatchNorm layer{weight(channels), weight(channels), leaf(Role::state, channels),
                          leaf(Role::state, channels), 0.1};
    const BatchNormResult result = batch_norm(transpose(x + 30.0, 1, 2), layer, Statistics::batch);
    const auto name = [&](Expr state) {
      return std::ranges::find(graph_.leaves, state.id, &Leaf::value)->name;
    };
    graph_.updates.push_back({name(layer.running_mean), result.running_mean.id});
    graph_.updates.push_back({name(layer.running_variance), result.running_variance.id});
    return transpose(result.y, 1, 2);
  }

  /// Elements meet along the first or second dimension, either of which may be the batch.
  Expr mix(Expr x) {
    const int dim = below(4) == 0 ? 1 : 0;
    const Expr positions = arange(builder_, x.size(dim));
    const Expr rows = reshape(x, {x.size(0) * x.size(1), x.size(2)});
    switch (below(10)) {
      case 0:
        return x - mean(x, {dim}) * 0.5;
      case 1:
        return x / (amax(x * x, {0, 1}) + 1.0);
      case 2:
        return softmax(x, dim) + x;
      case 3:
        return cumsum(x, dim) * 0.3;
      case 4:
        return x + take(x, dim, scalar_like(positions, x.size(dim) - 1) - positions) * 0.3;
      case 5:
        return pointwise("sin", {matmul(x, matmul(transpose(rows, 0, 1), rows * 0.02))});
      case 6:
        return x - narrow(x, dim, 0, 1) * 0.5;
      case 7:
        return x + mean(topk(x, dim, 2, below(2) == 0).first, {dim});
      default:
        return batch_normalize(x);
    }
  }

  void finish(Expr y) {
    builder_.set_source("loss");
    const Expr pooled = squeeze(mean(y, {1}), 1);
    Expr loss = mean(y * y, all_dims(y));
    switch (below(6)) {
      case 0:
        graph_.outputs = {{"y", y.id}, {"pooled", pooled.id}};
        return;
      case 1:
        loss = sqrt(loss);
        break;
      case 2:
        loss =
            cross_entropy(matmul(pooled, transpose(pooled, 0, 1)), arange(builder_, y.size(0)), {});
        break;
      case 3:
        loss = cross_entropy(transpose(y, 1, 2),
                             builder_.leaf(Role::input, "labels", i64({y.size(0), y.size(1)})),
                             {.ignore_index = 2});
        break;
      case 4:
        loss =
            reshape(loss, {}) + reshape(sum(weights_[0] * weights_[0], all_dims(weights_[0])), {});
        break;
      default:
        break;
    }
    graph_.outputs = {{"loss", reshape(loss, {}).id}};
  }

  std::mt19937 random_;
  DType dtype_;
  Graph graph_;
  Builder builder_{graph_};
  std::vector<Expr> earlier_;
  std::vector<Expr> weights_;
};

}  // namespace

Graph random_graph(std::uint32_t seed, DType dtype) { return Generator(seed, dtype).run(); }

}  // namespace koila
