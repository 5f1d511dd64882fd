#include <cfloat>

#include "runtime/cost/attention_scratch.h"
#include "runtime/kernels/attention/aten_attention.h"
#include "runtime/kernels/tensor_types.h"
#include "tests/exact/attention_reference.h"
#include "tests/runtime/kernels/harness.h"
#include "tests/support/fused_attention.h"
#include "tests/support/test_device.h"

namespace koila::testing {
namespace {

using attention::Kernel;
using attention::Pattern;
using Tensors = std::vector<Tensor>;

constexpr double kScale = 0.3;

enum class Mask : std::uint8_t { causal, window, padding, holes, packed, bias, lowest, gate };

/// Operands as koila::attention takes them, and what it must make of them.
struct Case {
  Case(Dice& dice, at::ScalarType type, const Ints& scores, const Ints& widths,
       const std::vector<Mask>& kinds)
      : scores(scores), wide(type == at::kDouble ? at::kDouble : at::kFloat) {
    const auto drawn = [&](std::int64_t group, std::int64_t length, std::int64_t width) {
      const Tensor x = normal({scores[0], length, scores[1], group, width}, type);
      return dice.flip() ? x.permute({0, 2, 3, 1, 4}) : x.permute({0, 2, 3, 1, 4}).contiguous();
    };
    operands = {drawn(scores[2], scores[3], widths[0]), drawn(1, scores[4], widths[0]),
                drawn(1, scores[4], widths[1])};
    out_gradient = drawn(scores[2], scores[3], widths[1]);
    for (const Mask kind : kinds) add(dice, kind);

    Tensors exact = operands;
    exact.insert(exact.end(), masks.begin(), masks.end());
    for (Tensor& x : exact) x = x.is_floating_point() ? x.detach().to(at::kDouble) : x;
    if (biased()) exact[3] = exact[3].expand(scores).clone();
    for (std::size_t i = 0; i < count(); ++i) exact[i].requires_grad_();
    wanted = spelled_attention(exact, kScale)[0];
    wanted.backward(out_gradient.to(at::kDouble));
    for (std::size_t i = 0; i < count(); ++i) wanted_gradients.push_back(exact[i].grad());
    out = at::full_like(out_gradient, NAN);
    statistics = at::full({scores[0], scores[1], scores[2], scores[3], 2}, NAN, wide);
  }

  void add(Dice& dice, Mask kind) {
    const Tensor key = at::arange(scores[4]).view({1, 1, 1, 1, -1});
    const Tensor query = at::arange(scores[3]).view({1, 1, 1, -1, 1}) + (scores[4] - scores[3]);
    const Tensor edge = at::randint(scores[4] + 1, {scores[0], 1, 1, 1, 1}, at::kLong);
    const Tensor zero = at::zeros({1, 1, 1, 1, 1}, at::kLong);
    const auto limit = [&](const Tensor& keys, const Tensor& queries) {
      masks.insert(masks.end(), {keys.to(at::kLong), queries.to(at::kLong)});
    };
    if (kind == Mask::causal) limit(key, query);
    if (kind == Mask::window) limit(-key, dice.between(0, 200) - query);
    if (kind == Mask::padding) limit(dice.flip() ? key < edge : key >= edge, zero);
    if (kind == Mask::holes) limit(at::rand({scores[0], 1, 1, 1, scores[4]}) < 0.3, zero);
    if (kind == Mask::packed) limit(key < edge, query < edge);
    if (kind < Mask::bias) return;
    const Tensor seen = (key <= query).logical_and(key >= edge);
    Tensor bias =
        normal({1, scores[1], scores[2], scores[3], scores[4]}, out_gradient.scalar_type());
    if (kind != Mask::bias) bias = bias.to(wide).where(seen, kind == Mask::gate ? -1e9 : -FLT_MAX);
    if (kind == Mask::gate) masks.insert(masks.begin(), seen);
    masks.insert(masks.begin(), bias.to(wide));
  }

  [[nodiscard]] bool biased() const { return !masks.empty() && masks[0].is_floating_point(); }
  [[nodiscard]] std::size_t count() const { return biased() ? 4 : 3; }

  [[nodiscard]] Tensors gradients(std::size_t count, double value) const {
    Tensors all;
    for (std::size_t i = 0; i < count; ++i)
      all.push_back(i == 3 ? at::full(scores, value, wide) : at::full_like(operands[i], value));
    return all;
  }

  /// A gradient that cancels is held to the precision of its terms.
  void check(const Tensors& gradients) const {
    const std::map<at::ScalarType, double> precision{
        {at::kDouble, 1e-12}, {at::kFloat, 1e-5}, {at::kHalf, 3e-3}, {at::kBFloat16, 2e-2}};
    CHECK(close(out, wanted.detach()));
    for (std::size_t i = 0; i < gradients.size(); ++i) {
      INFO("the gradient of operand ", i);
      const double size = std::max(wanted_gradients[i].abs().max().item<double>(), 3.0);
      CHECK((gradients[i] - wanted_gradients[i]).abs().max().item<double>() <=
            size * precision.at(out.scalar_type()));
    }
  }

  Ints scores;
  at::ScalarType wide;
  Tensors operands;
  Tensors masks;
  Tensor out_gradient;
  Tensor wanted;
  Tensors wanted_gradients;
  Tensor out;
  Tensor statistics;
};

std::vector<Mask> some_masks(Dice& dice) {
  const std::vector<std::vector<Mask>> kinds{{},
                                             {Mask::causal},
                                             {Mask::causal, Mask::window},
                                             {Mask::padding},
                                             {Mask::causal, Mask::padding},
                                             {Mask::causal, Mask::holes},
                                             {Mask::causal, Mask::packed},
                                             {Mask::bias},
                                             {Mask::padding, Mask::bias},
                                             {Mask::lowest},
                                             {Mask::gate}};
  return dice.pick(kinds);
}

Ints some_scores(Dice& dice) {
  return {dice.between(1, 2), dice.between(1, 3), dice.between(1, 2), dice.pick({1, 5, 70, 300}),
          dice.pick({1, 7, 33, 310})};
}

TEST_CASE("attention agrees with its spelled-out form, inside its scratch") {
  Dice dice;
  for (int trial = 0; trial < 80; ++trial) {
    dice.vary_threads();
    const at::ScalarType type = dice.flip() ? at::kFloat : dice.pick(kFloatingTypes);
    const std::int64_t width = dice.pick({3, 8, 20, 64});
    const Ints widths{width, dice.flip() ? width : dice.pick({1, 16})};
    const Case c(dice, type, some_scores(dice), widths, some_masks(dice));
    INFO("trial ", trial, ": ", type, at::IntArrayRef(c.scores), at::IntArrayRef(widths));
    AttentionSizes sizes{dtype_of(type), {c.scores.begin(), c.scores.end()}, widths[0], widths[1]};
    const Tensors& x = c.operands;
    CHECK(run("attention", {c.out, c.statistics, x[0], x[1], x[2], c.masks, kScale, true}) <=
          bytes_of(attention_scratch(sizes)));

    sizes.backward = true;
    const bool adding = dice.flip();
    const Tensors gradients = c.gradients(c.count(), adding ? 1 : NAN);
    Ints of{0, 1, 2, 3};
    of.resize(c.count());
    CHECK(run("attention_grad", {gradients, of, Ints(of.size(), adding ? 1 : 0), x[0], x[1], x[2],
                                 c.out, c.statistics, c.out_gradient, c.masks, kScale}) <=
          bytes_of(attention_scratch(sizes)));
    for (const Tensor& gradient : gradients) gradient.sub_(adding ? 1 : 0);
    c.check(gradients);
  }
}

/// Runs a case as a GPU of this capability would, on CPU kernels that stand in for the fused ones.
void check_in_blocks(const Case& c, int capability) {
  register_fused_attention();
  attention::Tensors all{c.operands[0], c.operands[1], c.operands[2], c.out, c.statistics};
  all.scale = kScale;
  for (std::size_t i = 0; i < c.masks.size(); ++i) {
    if (c.masks[i].scalar_type() != at::kLong) {
      (c.masks[i].is_floating_point() ? all.bias : all.gate) = c.masks[i];
      continue;
    }
    all.limits.emplace_back(c.masks[i].flatten(1).expand({c.scores[0], c.scores[4]}),
                            c.masks[i + 1].flatten(1).expand({c.scores[0], c.scores[3]}));
    ++i;
  }
  attention::forward_in_blocks(all, capability);
  const Tensors gradients = c.gradients(3, 0);
  attention::backward_in_blocks(all, c.out_gradient, {gradients[0], gradients[1], gradients[2]},
                                capability);
  c.check(gradients);
}

TEST_CASE("attention in blocks gives the fused kernels what they demand") {
  Dice dice;
  for (int trial = 0; trial < 60; ++trial) {
    const at::ScalarType type = dice.pick(std::array{at::kFloat, at::kHalf, at::kBFloat16});
    const Ints scores = dice.flip() ? some_scores(dice) : Ints{2, 1, 2, 290, 301};
    const Case c(dice, type, scores, {8, dice.pick({8, 8, 16})}, some_masks(dice));
    INFO("trial ", trial, ": ", type, at::IntArrayRef(c.scores));
    check_in_blocks(c, dice.pick({75, 90, 90}));
  }
  for (const at::ScalarType type : {at::kFloat, at::kHalf}) {
    const Ints scores{2, 1, 2, 70, kBlockLength + 100};
    check_in_blocks(Case(dice, type, scores, {8, 8}, {Mask::causal}), 90);
    check_in_blocks(Case(dice, type, scores, {8, 8}, {Mask::holes, Mask::padding}), 90);
  }
  CHECK(fused_calls.size() == 4);

  // A shift changes no weight, and leaves bfloat16 none of the bias's digits.
  const Case shifted(dice, at::kBFloat16, {1, 2, 1, 9, 9}, {8, 8}, {Mask::bias});
  shifted.masks[0].add_(500);
  check_in_blocks(shifted, 90);
}

TEST_CASE("attention shows a NaN, and gives NaN or zeros to a query that sees no key") {
  Dice dice;
  const Case c(dice, at::kFloat, {1, 1, 1, 4, 3}, {4, 4}, {Mask::causal});  // query 0 sees nothing
  const Tensors& x = c.operands;
  x[0].select(3, 2).select(3, 0).fill_(NAN);
  for (const bool zeros : {true, false}) {
    run("attention", {c.out, c.statistics, x[0], x[1], x[2], c.masks, kScale, zeros});
    CHECK(
        c.out.isnan().all(-1).flatten().equal(at::tensor({zeros ? 0 : 1, 0, 1, 0}).to(at::kBool)));
    CHECK(c.out.select(3, 0).eq(0).all().item<bool>() == zeros);
  }
}

TEST_CASE("attention reads no block that is masked whole") {
  Dice dice;
  const Case c(dice, at::kFloat, {1, 1, 1, 100, 2000}, {8, 8}, {});
  const Tensors& x = c.operands;
  x[2].narrow(3, 1000, 1000).fill_(NAN);
  const Tensor hidden = (at::arange(2000) >= 500).view({1, 1, 1, 1, -1});
  const Tensor zero = at::zeros({1, 1, 1, 1, 1}, at::kLong);
  std::vector<Tensors> all{{hidden.to(at::kLong), zero}};
  if (test_device() == "cpu") {  // a GPU skips by the limits alone
    for (const float fill : {-HUGE_VALF, -FLT_MAX})
      all.push_back({at::zeros({}).masked_fill(hidden, fill)});
  }
  for (const Tensors& masks : all) {
    run("attention", {c.out, c.statistics, x[0], x[1], x[2], masks, kScale, true});
    CHECK(c.out.isfinite().all().item<bool>());
  }
}

TEST_CASE("attention refuses operands that do not fit each other") {
  Dice dice;
  const Case c(dice, at::kFloat, {1, 2, 1, 4, 3}, {4, 4}, {});
  const Tensors& x = c.operands;
  const auto error = [&](const Tensor& value, const Tensors& masks) {
    return error_of("attention", {c.out, c.statistics, x[0], x[1], value, masks, kScale, true});
  };
  CHECK(error(x[2].narrow(3, 0, 2), {}).starts_with("attention needs dense rows"));
  CHECK(error(x[2], {at::zeros({1, 1, 1, 1, 3}, at::kLong)}) == "attention's limits come in pairs");
}

/// For one sample, as "queries x keys pattern" for each block.
std::string blocks_for(const std::vector<std::pair<Tensor, Tensor>>& limits) {
  const std::int64_t length = limits[0].first.size(1);
  std::string text;
  for (const attention::Block& block :
       attention::blocks_of({1, 1, length, length, 1, kCudaBlockScores},
                            {attention::limits_of(limits), 1, length, length})) {
    text += concat(text.empty() ? "" : ", ", block.queries.first, "..", block.queries.last, " x ",
                   block.keys.first, "..", block.keys.last, " ",
                   std::array{"full", "causal", "masked"}.at(static_cast<int>(block.pattern)));
  }
  return text;
}

TEST_CASE("attention's causal, padded and packed masks become blocks with no mask") {
  const Tensor position = at::arange(1000).unsqueeze(0);
  const auto causal = std::pair(position, position);
  const auto flag = [](const Tensor& x) { return x.to(at::kLong); };
  CHECK(blocks_for({causal}) == "0..1000 x 0..1000 causal");
  CHECK(blocks_for({causal, {flag(position >= 700), position * 0}}) ==
        "0..700 x 0..700 causal, 700..1000 x 0..700 full");
  CHECK(blocks_for({causal, {flag(position < 300), position * 0}}) ==
        "0..300 x 0..0 full, 300..1000 x 300..1000 causal");
  CHECK(blocks_for({causal, {flag(position < 400), flag(position < 400)}}) ==
        "0..400 x 0..400 causal, 400..1000 x 400..1000 causal");
  // A window of 100 keys slides from query 100 on.
  CHECK(blocks_for({causal, {-position, 99 - position}}) ==
        "0..100 x 0..100 causal, 100..612 x 1..612 masked, 612..1000 x 513..1000 masked");
}

TEST_CASE("attention's choice of kernel") {
  using enum DType;
  using enum Kernel;
  const std::vector<std::pair<attention::Conditions, Kernel>> table{
      {{90, bf16, 64, 64, Pattern::causal}, flash},
      {{80, f16, 256, 256, Pattern::full, true}, flash},
      {{121, bf16, 128, 128}, flash},
      {{90, bf16, 64, 64, Pattern::masked}, efficient},  // flash takes no bias,
      {{90, f32, 64, 64}, efficient},                    // nor float32,
      {{75, f16, 64, 64}, efficient},                    // nor a T4,
      {{90, f16, 192, 128}, efficient},                  // nor two widths,
      {{90, f16, 264, 264}, efficient},                  // nor one above 256
      {{86, f16, 208, 208}, flash},
      {{86, f16, 208, 208, Pattern::full, true}, efficient},
      {{120, f16, 224, 224, Pattern::full, true}, efficient},
      {{89, f16, 232, 232, Pattern::full, true}, flash},
      {{90, f16, 208, 208, Pattern::full, true}, flash},
      {{90, f32, 36, 36}, efficient},
      {{90, f16, 36, 36}, products},  // rows must be multiples of 16 bytes
      {{90, f32, 64, 6}, products},
      {{75, bf16, 64, 64}, products},
      {{90, f64, 64, 64}, products},
      {{130, f16, 64, 64}, products},
      {{0, f32, 64, 64}, products},
      {{90, f16, 64, 64, Pattern::masked, true, true}, products}};
  for (std::size_t row = 0; row < table.size(); ++row)
    CHECK_MESSAGE(attention::kernel_for(table[row].first) == table[row].second, "row ", row);
}

}  // namespace
}  // namespace koila::testing
