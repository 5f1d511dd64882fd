#include <cmath>
#include <limits>

#include "tests/runtime/kernels/harness.h"

namespace koila::testing {
namespace {

Ints with_size(Ints sizes, std::int64_t dim, std::int64_t size) {
  sizes[dim] = size;
  return sizes;
}

Ints random_sizes(Dice& dice) {
  return {dice.between(1, 5), dice.pick({1, 7, 30}), dice.pick({1, 16, 300})};
}

TEST_CASE("take and put are a matrix of weights and its transpose") {
  Dice dice;
  for (int trial = 0; trial < 60; ++trial) {
    const auto type = dice.pick(kFloatingTypes);
    const Tensor x = dice.scrambled(normal(random_sizes(dice), type));
    const std::int64_t dim = dice.between(0, 2);
    const bool weighted = dice.flip();
    const Tensor index = at::randint(
        x.size(dim), {dice.between(0, 40), weighted ? dice.between(1, 4) : 1}, at::kLong);
    const Tensor weight = weighted ? normal(index.sizes(), type) : Tensor();
    const Tensor matrix =
        at::zeros({index.size(0), x.size(dim)}, at::kDouble)
            .scatter_add(1, index, (weighted ? weight : at::ones_like(index)).to(at::kDouble));
    const auto times = [&](const Tensor& tensor, const Tensor& by) {
      return at::matmul(tensor.to(at::kDouble).movedim(dim, -1), by).movedim(-1, dim);
    };
    INFO("trial ", trial);
    const Tensor out = dice.scrambled(normal(with_size(x.sizes().vec(), dim, index.size(0)), type));
    CHECK(run("take", {out, x, dim, index, weight}) == 0);
    CHECK(close(out, times(x, matrix.t())));

    const bool accumulate = dice.flip();
    const Tensor total = dice.scrambled(normal(x.sizes(), type == at::kDouble ? type : at::kFloat));
    const Tensor expected = times(out, matrix) + (total * static_cast<int>(accumulate));
    CHECK(run("put", {total, out, dim, index, weight, accumulate}) == 0);
    CHECK(close(total, expected));
  }
}

TEST_CASE("gather and scatter_add agree with ATen") {
  Dice dice;
  for (int trial = 0; trial < 60; ++trial) {
    const auto type = dice.pick(
        std::array{at::kFloat, at::kDouble, at::kBFloat16, at::kHalf, at::kLong, at::kInt});
    const Tensor x = dice.scrambled(at::randint(-4, 5, random_sizes(dice), type));
    const std::int64_t dim = dice.between(0, 2);
    const Ints sizes = with_size(with_size(x.sizes().vec(), 0, dice.between(1, x.size(0))), dim,
                                 dice.between(0, 20));
    const Tensor index = dice.scrambled(at::randint(x.size(dim), sizes, at::kLong));
    INFO("trial ", trial);
    const Tensor out = dice.scrambled(at::zeros(sizes, type));
    run("gather", {out, x, dim, index});
    CHECK(out.equal(x.gather(dim, index)));
    const Tensor expected = x.scatter_add(dim, index, out);
    run("scatter_add", {x, dim, index, out});
    CHECK(x.equal(expected));
  }
}

TEST_CASE("an index out of range is an error that quotes it") {
  for (const std::int64_t bad : {-1, 5}) {
    const Tensor index = at::tensor({std::int64_t{0}, bad}).view({2, 1});
    const Tensor table = at::ones({5, 1});
    const Tensor dense = at::ones({2, 1});
    const std::string message =
        "index " + std::to_string(bad) + " is out of range for a dimension of size 5";
    CHECK(error_of("take", {dense, table, 0, index, Tensor()}) == message);
    CHECK(error_of("take", {dense, table, 0, index, dense.clone()}) == message);
    CHECK(error_of("put", {table, dense, 0, index, Tensor(), true}) == message);
    CHECK(error_of("gather", {dense, table, 0, index}) == message);
    CHECK(error_of("scatter_add", {table, 0, index, dense}) == message);
    CHECK(error_of("gather", {dense, table, 2, index}) == "gather: f32[5, 1] has no dimension 2");
  }
}

TEST_CASE("softmax agrees with ATen, in place and on masked rows") {
  const Dice dice;
  for (const auto type : kFloatingTypes) {
    for (const std::int64_t length : {1, 7, 48, 197, 5003}) {
      for (const bool zero_masked : {false, true}) {
        const Tensor x = (normal({3, 9, length + 2}, type) * 4).narrow(2, 1, length);
        x[0][1].fill_(-std::numeric_limits<double>::infinity());
        x[0][2][0] = -std::numeric_limits<double>::infinity();
        x[0][3][length / 2] = std::nan("");
        x[0][4][length / 2] = std::numeric_limits<double>::infinity();
        const Tensor expected = zero_masked ? at::_safe_softmax(x.to(at::kDouble, false, true), -1)
                                            : x.to(at::kDouble).softmax(-1);
        const Tensor out = zero_masked ? x : at::empty(x.sizes(), type);
        run("softmax", {out, x, zero_masked});
        CHECK_MESSAGE(close(out, expected), type, " ", length);
      }
    }
  }
}

TEST_CASE("top-k, whole or merged from chunks, is the start of a stable sort") {
  Dice dice;
  for (int trial = 0; trial < 60; ++trial) {
    const auto type = dice.pick(
        std::array{at::kFloat, at::kFloat, at::kDouble, at::kBFloat16, at::kLong, at::kByte});
    const std::int64_t length = dice.pick({1, 9, 200, 1500});
    const std::int64_t k = std::min(length, dice.pick({1, 8, 200}));
    const bool largest = dice.flip();
    const Tensor x = at::randint(100, {2, 3, length}, type);
    if (x.is_floating_point()) {
      x.masked_fill_(x == 7, std::nan(""));
    }
    const auto best_of = [&](const Tensor& part) {
      const Ints sizes{2, 3, std::min(k, part.size(2))};
      std::array best{at::empty(sizes, type), at::empty(sizes, at::kLong)};
      CHECK(run("topk", {best[0], best[1], part, largest}) == 0);
      return best;
    };
    const auto whole = best_of(x);
    const std::array merged{dice.scrambled(at::zeros_like(whole[0])),
                            dice.scrambled(at::zeros_like(whole[1]))};
    for (std::int64_t seen = 0, added = 0; seen < length; seen += added) {
      added = dice.between(1, length - seen);
      const auto part = best_of(x.narrow(2, seen, added));
      run("merge_topk", {merged[0], merged[1], part[0], part[1], seen, largest});
    }
    const auto [values, indices] = x.sort(/*stable=*/true, -1, largest);
    for (const auto& best : {whole, merged}) {
      CHECK_MESSAGE(close(best[0], values.narrow(2, 0, k)), "trial ", trial);
      CHECK_MESSAGE(best[1].equal(indices.narrow(2, 0, k)), "trial ", trial);
    }
  }
}

TEST_CASE("top-k of a few floats is right with rare ties, infinities and NaN") {
  Dice dice;
  for (int trial = 0; trial < 200; ++trial) {
    const std::int64_t length = dice.between(17, 400);
    const std::int64_t k = dice.between(1, 17);
    const bool largest = dice.flip();
    const Tensor x = at::randint(-length, length, {20, length}, at::kFloat);
    const double infinity = std::numeric_limits<double>::infinity();
    for (const double odd : {infinity, -infinity, std::nan("")}) {
      x.masked_fill_(at::rand_like(x) < dice.pick(std::array{0.0, 0.0, 0.005, 0.95}), odd);
    }
    const Tensor values = at::empty({20, k});
    const Tensor indices = at::empty({20, k}, at::kLong);
    run("topk", {values, indices, x, largest});
    const auto [sorted, order] = x.sort(/*stable=*/true, -1, largest);
    CHECK_MESSAGE(values.allclose(sorted.narrow(1, 0, k), 0, 0, true), "trial ", trial);
    CHECK_MESSAGE(indices.equal(order.narrow(1, 0, k)), "trial ", trial);
  }
}

Tensor uniform(const Tensor& rows, const Tensor& columns, const Ints& seed, std::int64_t stream) {
  Tensor out = at::empty({rows.size(0), columns.size(0)});
  run("uniform", {out, at::tensor(seed), rows.view({-1, 1}), columns, stream});
  return out;
}

TEST_CASE("random numbers depend on position alone, and are uniform and independent") {
  const Tensor all = at::arange(400);
  const Tensor whole = uniform(all, all, {1, 2}, 3);
  CHECK(uniform(at::arange(17, 20), at::arange(101, 390), {1, 2}, 3)
            .equal(whole.slice(0, 17, 20).slice(1, 101, 390)));
  CHECK(whole.min().item<float>() >= 0);
  CHECK(whole.max().item<float>() < 1);
  // Each of 10 bins expects 16,000, with a deviation of 120.
  CHECK((at::histc(whole, 10, 0, 1) - 16000).abs().max().item<float>() < 500);
  for (const Tensor& other :
       {uniform(all, all, {2, 2}, 3), uniform(all, all, {1, 3}, 3), uniform(all, all, {1, 2}, 4),
        uniform(all + (std::int64_t{1} << 32U), all, {1, 2}, 3), whole.roll(1, 0), whole.roll(1, 1),
        whole.t()}) {
    CHECK(std::abs(12 * ((whole - 0.5) * (other - 0.5)).mean().item<float>()) < 0.015);
  }
}

/// ATen's 3-D pooling stands for the lower ranks too.
Ints padded(Ints values, std::int64_t filler) {
  values.resize(3, filler);
  return values;
}

TEST_CASE("pooling and its gradients agree with ATen") {
  Dice dice;
  for (int trial = 0; trial < 80; ++trial) {
    const auto type = dice.pick(kFloatingTypes);
    Ints spatial;
    Ints kernel;
    Ints stride;
    Ints padding;
    Ints dilation;
    for (std::int64_t rank = dice.between(1, 3); rank > 0; --rank) {
      spatial.push_back(dice.between(5, 9));
      kernel.push_back(dice.between(1, 3));
      stride.push_back(dice.between(1, 3));
      padding.push_back(dice.between(0, kernel.back() / 2));
      dilation.push_back(dice.between(1, 2));
    }
    const auto lowered = [&](const Tensor& tensor) {
      return tensor.flatten(1 + std::ssize(kernel));
    };
    const auto blank = [&](const Tensor& like, at::ScalarType of) {
      return channels_last(lowered(at::full(like.sizes(), 9, of)));
    };
    const auto given = [&](const Tensor& tensor) {
      return channels_last(lowered(tensor).to(type));
    };
    Ints sizes = padded(spatial, 1);
    sizes.insert(sizes.begin(), {dice.between(1, 2), dice.pick({1, 5, 16, 260})});
    const Tensor x = at::randint(-50, 50, sizes, at::kDouble);
    const auto [k, s, p, d] =
        std::array{padded(kernel, 1), padded(stride, 1), padded(padding, 0), padded(dilation, 1)};
    const bool ceil = dice.flip();
    const bool count_padding = dice.flip();
    const Tensor dx = blank(x, type);
    INFO("trial ", trial);

    const auto [top, from] = at::max_pool3d_with_indices(x, k, s, p, d, ceil);
    Tensor out = blank(top, type);
    const Tensor indices = blank(top, at::kInt);
    run("max_pool", {out, indices, given(x), kernel, stride, padding, dilation});
    CHECK(close(out, lowered(top)));
    CHECK(close(indices, lowered(from)));
    run("max_pool_grad", {dx, given(top), indices});
    CHECK(close(dx, lowered(at::max_pool3d_with_indices_backward(top, x, k, s, p, d, ceil, from))));

    const Tensor mean = at::avg_pool3d(x, k, s, p, ceil, count_padding);
    out = blank(mean, type);
    run("avg_pool", {out, given(x), kernel, stride, padding, count_padding});
    CHECK(close(out, lowered(mean)));
    run("avg_pool_grad", {dx, given(mean.round()), kernel, stride, padding, count_padding});
    CHECK(close(dx, lowered(at::avg_pool3d_backward(mean.round(), x, k, s, p, ceil, count_padding,
                                                    std::nullopt))));
  }
}

}  // namespace
}  // namespace koila::testing
