#include <algorithm>
#include <random>

#include "compiler/ops/layers.h"
#include "runtime/support/fail.h"
#include "tests/exact/random_graph.h"

namespace koila {
namespace {

class ImageGenerator {
 public:
  explicit ImageGenerator(std::uint32_t seed) : random_(seed) {}

  Graph run() {
    graph_.hints = {{"N", 2}, {"H", 23 + below(8)}};
    const Size height = below(3) == 0 ? Size(Symbol("H")) : Size(21 + below(4));
    Expr x = builder_.leaf(Role::input, "x", {DType::f64, {Symbol("N"), 2, height, 9 + below(4)}});
    graph_.leaves.back().batch_axis = 0;
    for (int layers = 2 + below(5); layers > 0; --layers) {
      builder_.set_source(concat("layer", layers));
      earlier_.push_back(x);
      x = pointwise("sin", {layer(x)});
    }
    x = convolve(x);
    graph_.outputs = {below(3) == 0 ? Named{"y", x.id}
                                    : Named{"loss", reshape(mean(x * x, all_dims(x)), {}).id}};
    return std::move(graph_);
  }

 private:
  int below(int count) { return static_cast<int>(random_() % static_cast<unsigned>(count)); }

  Expr weight(const Shape& shape) {
    return builder_.leaf(Role::parameter, concat("w", graph_.leaves.size()), {DType::f64, shape});
  }

  /// Only a tall image may shrink, and only a short one may grow.
  [[nodiscard]] bool is_tall(Expr x) const { return builder_.hint(x.size(2)) >= 16; }

  Expr convolve(Expr x) {
    const int kernel = 1 + below(4);
    const int dilation = 1 + below(2);
    const int span = ((kernel - 1) * dilation) + 1;
    const Window window{{is_tall(x) && below(2) == 0 ? 2 + below(2) : 1, 1},
                        {is_tall(x) ? below(span + 1) : span / 2, 1},
                        {dilation, 1}};
    return conv(x, weight({2, x.size(1), kernel, 3}), weight({2}), window, 1) * 0.3;
  }

  Expr convolve_transposed(Expr x) {
    const int kernel = 1 + below(4);
    const int stride = is_tall(x) ? 1 : 2 + below(2);
    const Window window{{stride, 1}, {below(kernel), 1}, {1 + below(2), 1}};
    return conv_transpose(x, weight({x.size(1), 2, kernel, 3}), weight({2}), window, 1,
                          {below(stride), 0}) *
           0.3;
  }

  Expr pool(Expr x, bool largest) {
    const int kernel = 2 + below(2);
    const Window window{{is_tall(x) ? 1 + below(3) : 1, 1},
                        {is_tall(x) ? below(2) : 1, 1},
                        {largest && is_tall(x) ? 1 + below(2) : 1, 1}};
    const bool ceil_mode = below(2) == 0;
    return largest ? max_pool(x, {kernel, 3}, window, ceil_mode).first
                   : avg_pool(x, {kernel, 3}, window, ceil_mode, below(2) == 0);
  }

  /// Each new row mixes the three old rows around it.
  Expr resize(Expr x) {
    const Nearby nearby = is_tall(x) ? Nearby{2, 1, 1} : Nearby{1, 2 + below(2), 1};
    const Size rows = floor_div(x.size(2) * nearby.spread, nearby.stride);
    const Expr centre = arange(builder_, rows) * static_cast<double>(nearby.stride) /
                        static_cast<double>(nearby.spread);
    if (below(2) == 0) return take(x, 2, centre, nearby);
    const Expr index = unsqueeze(centre, 1) + arange(builder_, 3) - 1.0;
    return resample(x, 2, clamp_index(index, x.size(2)), pointwise("cos", {cast(index, x.dtype())}),
                    nearby);
  }

  Expr pad_or_crop(Expr x) {
    const int before = below(3);
    const int after = below(3);
    return is_tall(x) && below(2) == 0 ? narrow(x, 2, before, x.size(2) - before - after)
                                       : pad(x, 2, before, after, 0.5);
  }

  Expr layer(Expr x) {
    const Expr same = *std::ranges::find(earlier_, x.shape(), &Expr::shape);
    switch (below(12)) {
      case 0:
        return pool(x, true);
      case 1:
        return pool(x, false);
      case 2:
        return normalize(x, below(2) == 0 ? Dims{2, 3} : Dims{0, 2, 3}, weight({x.size(1), 1, 1}),
                         {}, 0.1);
      case 3:
        return cat({x, same * same}, 1);
      case 4:
        return dropout(x, 0.2).first + same;
      case 5:
        return convolve_transposed(x);
      case 6:
        return resize(x);
      case 7:
        return pad_or_crop(x);
      case 8:
        return x - (below(2) == 0 ? amin(detach(x), {2}) : mean(topk(x, 2, 2, true).first, {2}));
      default:
        return convolve(x);
    }
  }

  std::mt19937 random_;
  Graph graph_;
  Builder builder_{graph_};
  std::vector<Expr> earlier_;
};

}  // namespace

Graph random_image_graph(std::uint32_t seed) { return ImageGenerator(seed).run(); }

}  // namespace koila
