#include <cmath>

#include "runtime/cost/masked_scratch.h"
#include "runtime/kernels/masked_matmul.h"
#include "runtime/kernels/tensor_types.h"
#include "tests/runtime/kernels/harness.h"

namespace koila::testing {
namespace {

constexpr std::array kTypes{at::kFloat,  at::kFloat, at::kFloat,
                            at::kDouble, at::kHalf,  at::kBFloat16};

/// The type of a gradient for factors of this type.
at::ScalarType total_type(Dice& dice, at::ScalarType type) {
  return type != at::kDouble && dice.flip() ? at::kFloat : type;
}

/// What a result holds at first. Unless it accumulates, a kernel must not read it.
Tensor start(at::IntArrayRef sizes, at::ScalarType type, bool accumulate) {
  return accumulate ? normal(sizes, type) : at::full(sizes, std::nan(""), type);
}

/// The same [batch, head, row, column] values, perhaps transposed, perhaps with heads side by side.
Tensor laid_out(Dice& dice, const Tensor& tensor) {
  const bool transpose = dice.flip();
  Tensor result = transpose ? tensor.mT() : tensor;
  result = dice.flip() ? result.contiguous() : result.transpose(1, 2).contiguous().transpose(1, 2);
  return transpose ? result.mT() : result;
}

TEST_CASE("matmul agrees with ATen in any layout, within its scratch") {
  Dice dice;
  for (int trial = 0; trial < 150; ++trial) {
    if (trial % 15 == 0) {
      dice.vary_threads();
    }
    const auto type = dice.pick(kTypes);
    const auto size = [&] { return dice.pick({0, 1, 1, 2, 7, 32, 48, 64, 64, 130, 197, 401}); };
    const Ints batch{dice.pick({1, 1, 2}), dice.pick({1, 1, 3})};
    const auto [m, n, k] = std::array{size(), size(), size()};
    const Tensor a = laid_out(dice, normal({batch[0], dice.flip() ? batch[1] : 1, m, k}, type));
    const Tensor b = laid_out(dice, normal({1, batch[1], k, n}, type))
                         .expand({dice.flip() ? batch[0] : 1, -1, -1, -1});
    const Tensor bias = dice.flip() ? normal({n}, type) : Tensor();
    const bool accumulate = dice.flip();
    const Tensor out =
        laid_out(dice, start({batch[0], batch[1], m, n}, total_type(dice, type), accumulate));
    Tensor expected = at::matmul(a.to(at::kDouble), b.to(at::kDouble)) + out.nan_to_num(0);
    expected = bias.defined() ? expected + bias : expected;
    INFO("trial ", trial, ": ", type, " ", out.sizes(), " over ", k);
    CHECK(run("matmul", {out, a, b, bias, accumulate}) <=
          bytes_of(matmul_scratch(dtype_of(type), shape_of(out), k)));
    CHECK(close(out, expected));
  }
}

TEST_CASE("masked_matmul leaves out the rows of its mask, whatever they hold") {
  Dice dice;
  for (int trial = 0; trial < 60; ++trial) {
    const auto type = dice.pick(kTypes);
    const std::int64_t rows = dice.pick({0, 1, 9, 70, 300});
    const auto [m, n] = std::array{dice.pick({1, 7, 48}), dice.pick({1, 7, 48})};
    // No row, all, a few runs, and many.
    const std::int64_t run_length = dice.pick({1, 1, 40});
    const Tensor mask = at::rand({rows})
                            .repeat_interleave(run_length)
                            .narrow(0, 0, rows)
                            .lt(dice.pick(std::array{0.0, 0.2, 0.6, 0.6, 1.0}));
    const auto masked = [&](const Tensor& x, double other) {
      return x.masked_fill(mask.logical_not().unsqueeze(1), other);
    };
    const auto any_layout = [&](const Tensor& x) {
      return dice.flip() ? x.contiguous() : x.t().contiguous().t();
    };
    const bool summed = dice.flip();
    const bool accumulate = dice.flip();
    const Tensor x = normal({rows, m}, type);
    const Tensor y = normal({summed ? rows : m, n}, type);
    const Tensor bias = !summed && dice.flip() ? normal({n}, type) : Tensor();
    const Tensor out =
        any_layout(start({summed ? m : rows, n}, total_type(dice, type), accumulate));
    Tensor expected = (summed ? masked(x, 0).t() : x).to(at::kDouble).mm(y.to(at::kDouble));
    if (!summed) expected = masked(bias.defined() ? expected + bias : expected, 0);
    expected = expected + out.nan_to_num(0);
    const Tensor a = any_layout(summed ? masked(x, NAN).t() : masked(x, NAN));
    const Tensor b = any_layout(summed ? masked(y, NAN) : y);
    INFO("trial ", trial, ": ", type, " ", out.sizes(), " of ", rows, " rows");
    CHECK(run("masked_matmul", {out, a, b, bias, mask, false, summed, accumulate}) <=
          bytes_of(masked_matmul_scratch(dtype_of(type), shape_of(out), a.size(1), summed)));
    CHECK(close(out, expected));
  }
  CHECK(error_of("masked_matmul", {at::empty({2, 4}), at::ones({2, 3}), at::ones({3, 4}), Tensor(),
                                   at::ones({3}, at::kBool), false, false, false}) ==
        "a masked product of 3 rows cannot multiply f32[2, 3] by f32[3, 4] into f32[2, 4]");
}

TEST_CASE("a low-rank adapter's products agree with ATen's, on any number of threads") {
  Dice dice;
  for (const std::int64_t rank : {4, 16, 32}) {
    dice.vary_threads();
    const Tensor x = normal({415, 592}, at::kFloat);
    const Tensor low = normal({415, rank}, at::kFloat);
    const Tensor down = normal({rank, 592}, at::kFloat);
    for (const auto& [a, b] : {std::pair(x, down.t()), {low, down}, {low.t(), x}, {x.t(), low}}) {
      const Tensor out = normal({a.size(0), b.size(1)}, at::kFloat);
      const Tensor expected = at::matmul(a.to(at::kDouble), b.to(at::kDouble)) + out;
      INFO(a.sizes(), " by ", b.sizes());
      CHECK(run("matmul", {out, a, b, Tensor(), true}) <=
            bytes_of(matmul_scratch(DType::f32, shape_of(out), a.size(1))));
      CHECK(close(out, expected));
    }
  }
}

TEST_CASE("a masked product takes the form that suits its mask") {
  // Of every `period` rows among 4096, the first `length` are live.
  const auto form = [](int period, int length, std::int64_t columns, bool on_gpu) {
    std::vector<std::uint8_t> mask(4096);
    for (int row = 0; row < 4096; ++row) mask[row] = row % period < length ? 1 : 0;
    return masked_form(
        {.a = {.sizes = {4096, 4096}}, .b = {.sizes = {4096, columns}}, .on_gpu = on_gpu},
        LiveRows(mask));
  };
  for (const bool on_gpu : {false, true}) {
    CHECK(form(2048, 1000, 4096, on_gpu) == MaskedForm::runs);
    CHECK(form(8, 1, 4096, on_gpu) == MaskedForm::gathered);
    CHECK(form(64, 63, 4096, on_gpu) == MaskedForm::whole);
  }
  CHECK(form(2048, 1000, 16, true) == MaskedForm::whole);  // launches cost more than it does
}

TEST_CASE("matmul refuses operands that do not fit") {
  const auto error_with = [](const Tensor& b, const Tensor& bias = {}) {
    return error_of("matmul", {at::empty({2, 4}), at::ones({2, 3}), b, bias, false});
  };
  CHECK(error_with(at::ones({5, 4})) ==
        "matmul cannot multiply f32[2, 3] by f32[5, 4] into f32[2, 4]");
  CHECK(error_with(at::ones({3, 4}, at::kDouble)).starts_with("matmul cannot multiply"));
  CHECK(error_with(at::ones({1, 1}).expand({3, 4})).starts_with("matmul needs dense rows"));
  CHECK(
      error_with(at::ones({3, 4}), at::ones({3})).starts_with("matmul cannot add the bias f32[3]"));
}

struct ConvCase {
  Tensor x;
  Tensor weight;
  Ints stride;
  Ints padding;
  Ints dilation;
  std::int64_t groups = 1;
};

ConvCase random_conv(Dice& dice) {
  ConvCase conv{.groups = dice.pick({1, 1, 1, 2, 16})};
  const auto channels = [&] {
    return conv.groups == 16 ? dice.between(1, 2) : dice.pick({1, 3, 16, 40});
  };
  Ints x{dice.pick({0, 1, 1, 2, 2, 3, 3}), conv.groups * channels()};
  Ints weight{conv.groups * channels(), x[1] / conv.groups};
  const bool pointwise = dice.between(0, 5) == 0;
  const std::int64_t rank = dice.between(1, 3);
  for (std::int64_t dim = 0; dim < rank; ++dim) {
    weight.push_back(pointwise ? 1 : dice.between(1, 3));
    conv.stride.push_back(pointwise ? 1 : dice.pick({1, 1, 2, 3}));
    conv.padding.push_back(pointwise ? 0 : dice.between(0, 2));
    conv.dilation.push_back(dice.pick({1, 1, 2}));
    x.push_back(dice.between(5, Ints{300, 24, 9}[rank - 1]));
  }
  const auto type = dice.pick(kTypes);
  conv.x = channels_last(normal(x, type));
  conv.weight = normal(weight, type);
  return conv;
}

void check_conv(Dice& dice, const ConvCase& conv) {
  const auto& [x, weight, stride, padding, dilation, groups] = conv;
  const auto type = x.scalar_type();
  const Ints zeros(stride.size(), 0);
  const Tensor bias = dice.flip() ? normal({weight.size(0)}, type) : Tensor();
  const Tensor y = at::convolution(x.to(at::kDouble), weight.to(at::kDouble),
                                   bias.defined() ? bias.to(at::kDouble) : bias, stride, padding,
                                   dilation, false, zeros, groups);
  const Tensor dy = channels_last(normal(y.sizes(), type));
  const auto [dx, dw, unused] = at::convolution_backward(
      dy.to(at::kDouble).contiguous(), x.to(at::kDouble).contiguous(), weight.to(at::kDouble),
      std::nullopt, stride, padding, dilation, false, zeros, groups, {true, true, false});
  const auto bound = [&](ConvPart part) {
    return bytes_of(conv_scratch(part, dtype_of(type), shape_of(conv.x), shape_of(conv.weight),
                                 shape_of(y), conv.groups));
  };

  Tensor out = channels_last(start(y.sizes(), type, false));
  CHECK(run("conv", {out, x, weight, bias, stride, padding, dilation, groups}) <=
        bound(ConvPart::forward));
  CHECK(close(out, y));

  out = channels_last(start(x.sizes(), type, false));
  CHECK(run("conv_input_grad", {out, dy, weight, stride, padding, dilation, groups}) <=
        bound(ConvPart::input_grad));
  CHECK(close(out, dx));

  const bool accumulate = dice.flip();
  out = start(weight.sizes(), total_type(dice, type), accumulate);
  const Tensor expected = dw + out.nan_to_num(0);
  CHECK(run("conv_weight_grad", {out, x, dy, stride, padding, dilation, groups, accumulate}) <=
        bound(ConvPart::weight_grad));
  // cuDNN gives a gradient in its operands' type, which only then is added in float32.
  CHECK(close(runs_gpu_forms() ? out.to(type) : out, expected));
}

TEST_CASE("a convolution and its gradients agree with ATen, within their scratch") {
  Dice dice;
  for (int trial = 0; trial < 120; ++trial) {
    if (trial % 15 == 0) {
      dice.vary_threads();
    }
    const ConvCase conv = random_conv(dice);
    INFO("trial ", trial, ": ", conv.x.scalar_type(), " ", conv.x.sizes(), " with ",
         conv.weight.sizes());
    check_conv(dice, conv);
  }
}

TEST_CASE("a patch embedding and a strided, dilated convolution agree with ATen") {
  Dice dice;
  const auto image = [](std::int64_t channels, std::int64_t edge) {
    return channels_last(normal({2, channels, edge, edge}, at::kFloat));
  };
  check_conv(dice, {image(3, 224), normal({192, 3, 16, 16}, at::kFloat), {16, 16}, {0, 0}, {1, 1}});
  check_conv(dice, {image(64, 28), normal({64, 64, 3, 3}, at::kFloat), {2, 2}, {2, 2}, {2, 2}});
}

TEST_CASE("convolutions with room for a packed weight agree with ATen, for any window and groups") {
  // Inputs and outputs of a group, and the groups.
  const std::vector<Ints> kinds{{1, 16, 1},  {3, 70, 1}, {16, 16, 1}, {50, 300, 1},
                                {270, 9, 1}, {1, 1, 40}, {4, 6, 8},   {1, 2, 24}};
  Dice dice;
  for (int trial = 0; trial < (runs_gpu_forms() ? 4 : 40); ++trial) {
    if (trial % 7 == 0) dice.vary_threads();
    const Ints& kind = kinds[trial % kinds.size()];
    ConvCase conv{.groups = kind[2]};
    Ints x{2, kind[0] * kind[2]};
    Ints weight{kind[1] * kind[2], kind[0]};
    const std::int64_t rank = dice.between(1, 3);
    const double outputs = (kind[0] * kind[1] > 1000 ? 300 : 2000);
    for (std::int64_t dim = 0; dim < rank; ++dim) {
      weight.push_back(dice.between(dim == 0 ? 2 : 1, 6 - rank));
      conv.stride.push_back(dice.between(1, rank == 3 ? 2 : 4));
      conv.padding.push_back(dice.between(0, 3));
      conv.dilation.push_back(dice.pick({1, 1, 2, 3}));
      const auto edge =
          static_cast<std::int64_t>(std::pow(outputs, 1.0 / static_cast<double>(rank)));
      x.push_back((edge * conv.stride.back()) + dice.between(1, 3));
    }
    conv.x = channels_last(normal(x));
    conv.weight = normal(weight);
    INFO("trial ", trial, ": ", conv.x.sizes(), " with ", conv.weight.sizes());
    check_conv(dice, conv);
  }
}

TEST_CASE("conv refuses tensors that do not fit its window") {
  const auto error_with = [](const Tensor& x, std::int64_t stride, std::int64_t groups) {
    return error_of("conv", {channels_last(at::empty({1, 4, 6})), x, at::ones({4, 2, 3}), Tensor(),
                             Ints{stride}, Ints{0}, Ints{1}, groups});
  };
  const Tensor x = channels_last(at::ones({1, 2, 8}));
  CHECK(error_with(x, 1, 1) == "");
  CHECK(error_with(x, 2, 1) == "conv's window does not turn f32[1, 2, 8] into f32[1, 4, 6]");
  CHECK(error_with(x, 0, 1).ends_with("is out of range"));
  CHECK(error_with(x, 1, 0).ends_with("in 0 groups"));
  CHECK(error_with(x.contiguous(), 1, 1) == "conv needs channels-last tensors");
}

}  // namespace
}  // namespace koila::testing
