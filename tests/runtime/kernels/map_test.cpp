#include <cmath>
#include <functional>
#include <limits>

#include "runtime/cost/scratch.h"
#include "runtime/kernels/arithmetic.h"
#include "tests/runtime/kernels/harness.h"

namespace koila::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct Program {
  std::vector<Tensor> inputs;
  std::vector<at::Scalar> constants;
  at::ScalarType compute = at::kFloat;
  Ints code;
  std::vector<Tensor> outputs;
  Ints sinks;

  std::int64_t add(Opcode opcode, std::int64_t a, std::int64_t b = 0, std::int64_t c = 0) {
    code.insert(code.end(), {static_cast<std::int64_t>(opcode), a, b, c});
    return std::ssize(inputs) + std::ssize(constants) + (std::ssize(code) / kInstructionWidth) - 1;
  }
  Tensor write(const Tensor& output, std::int64_t source, Sink sink = Sink::assign) {
    sinks.insert(sinks.end(), {source, static_cast<std::int64_t>(sink)});
    return outputs.emplace_back(output);
  }
  [[nodiscard]] std::vector<c10::IValue> over(at::IntArrayRef shape) const {
    return {outputs, inputs, shape, compute, code, c10::List<at::Scalar>(constants), sinks};
  }
};

Tensor reference(Opcode opcode, const Tensor& a, const Tensor& b, const Tensor& c) {
  using Unary = Tensor (*)(const Tensor&);
  using Binary = Tensor (*)(const Tensor&, const Tensor&);
  static const std::vector<Unary> kUnary{
      at::neg,
      at::abs,
      at::sign,
      at::floor,
      at::ceil,
      at::round,
      at::trunc,
      at::reciprocal,
      at::sqrt,
      at::rsqrt,
      at::exp,
      at::expm1,
      at::log,
      at::log1p,
      at::sin,
      at::cos,
      at::tan,
      at::asin,
      at::acos,
      at::atan,
      at::sinh,
      at::cosh,
      at::tanh,
      at::asinh,
      at::acosh,
      at::atanh,
      at::erf,
      at::sigmoid,
      at::relu,
      [](const Tensor& x) { return x * at::erfc(-x / std::sqrt(2.0)) / 2; },
      [](const Tensor& x) { return at::gelu(x, "tanh"); },
      at::logical_not,
      at::isnan,
      at::isinf};
  static const std::vector<Binary> kBinary{
      [](const Tensor& x, const Tensor& y) { return x + y; },
      [](const Tensor& x, const Tensor& y) { return x - y; },
      at::mul,
      [](const Tensor& x, const Tensor& y) {
        return x.is_floating_point() ? x / y : at::div(x, y, "trunc");
      },
      at::pow,
      at::fmod,
      at::remainder,
      at::maximum,
      at::minimum,
      at::eq,
      at::ne,
      at::lt,
      at::le,
      at::logical_and,
      at::logical_or,
      at::logical_xor,
      at::bitwise_and,
      at::bitwise_or,
      at::bitwise_xor,
      [](const Tensor& x, const Tensor& y) { return at::threshold_backward(x, y, 0); },
      [](const Tensor& x, const Tensor& y) { return at::gelu_backward(x, y); },
      [](const Tensor& x, const Tensor& y) { return at::gelu_backward(x, y, "tanh"); }};
  const auto number = static_cast<std::size_t>(opcode);
  if (opcode == Opcode::where) {
    return at::where(a != 0, b, c);
  }
  return (number < kUnary.size() ? kUnary[number](a) : kBinary.at(number - kUnary.size())(a, b))
      .to(a.scalar_type());
}

/// The CPU has a loop for each choice of single operands. A GPU would compile a kernel for each.
unsigned choices_of_single(Opcode opcode) {
  return runs_gpu_forms() ? 1 : 1U << operand_count(opcode);
}

/// Each operand is a whole tensor or a single number, as the bits of `single` say.
Tensor mapped(Opcode opcode, std::vector<Tensor>& operands, unsigned single) {
  const Ints shape = operands[0].sizes().vec();
  Program program{.compute = operands[0].scalar_type()};
  for (unsigned i = 0; i < 3; ++i) {
    program.inputs.push_back(((single >> i) & 1U) != 0 ? operands[i].narrow(0, 5, 1) : operands[i]);
    operands[i] = program.inputs[i].expand(shape);
  }
  Tensor out = program.write(at::empty(shape, program.compute), program.add(opcode, 0, 1, 2));
  run("map", program.over(shape));
  return out;
}

TEST_CASE("every opcode on floats agrees with ATen, element by element") {
  const Dice dice;
  const Tensor special = at::tensor({0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, 1e-20, 1e-41, 80.0, -80.0,
                                     -200.0, kInfinity, -kInfinity, std::nan("")});
  const Tensor count = at::arange(special.numel() * special.numel());
  const Tensor first =
      at::cat({normal({900}) * 3, special.index_select(0, count % special.numel())});
  const Tensor second = at::cat({normal({900}) * 3, special.repeat_interleave(special.numel())});
  for (int number = 0; number < kOpcodeCount; ++number) {
    const auto opcode = static_cast<Opcode>(number);
    if (opcode >= Opcode::bitwise_and && opcode <= Opcode::bitwise_xor) {
      continue;
    }
    for (const auto type : {at::kFloat, at::kDouble}) {
      for (unsigned single = 0; single < choices_of_single(opcode); ++single) {
        std::vector operands{first.to(at::kFloat).to(type), second.to(at::kFloat).to(type),
                             normal(first.sizes(), type)};
        const Tensor actual = mapped(opcode, operands, single);
        const Tensor expected = reference(opcode, operands[0].to(at::kDouble),
                                          operands[1].to(at::kDouble), operands[2].to(at::kDouble))
                                    .to(type);
        // These subtract nearly equal numbers, so their error is relative to the operands.
        const bool cancels = opcode == Opcode::gelu || opcode == Opcode::gelu_tanh ||
                             opcode == Opcode::remainder || opcode == Opcode::gelu_backward ||
                             opcode == Opcode::gelu_tanh_backward;
        const double precision = type == at::kFloat ? 6e-7 : 1e-13;
        INFO("opcode ", number, " ", type, " ", single);
        CHECK(actual.allclose(expected, precision, cancels ? 40 * precision : 1e-37, true));
      }
    }
  }
}

TEST_CASE("every opcode on integers agrees with ATen exactly") {
  const Dice dice;
  for (int number = 0; number < kOpcodeCount; ++number) {
    const auto opcode = static_cast<Opcode>(number);
    for (unsigned single = 0; takes_integers(opcode) && single < choices_of_single(opcode);
         ++single) {
      std::vector operands{
          at::randint(-3, 4, {700}, at::kLong) * at::randint(1, 3, {700}, at::kLong).pow(60),
          at::randint(-4, 5, {700}, at::kLong), at::randint(99, {700}, at::kLong)};
      if (divides(opcode)) {
        operands[1].masked_fill_(operands[1] == 0, 7);
      }
      const Tensor actual = mapped(opcode, operands, single);
      INFO("opcode ", number, " ", single);
      CHECK(actual.equal(reference(opcode, operands[0], operands[1], operands[2])));
    }
  }
}

TEST_CASE("integer division never raises a signal") {
  const std::int64_t least = std::numeric_limits<std::int64_t>::min();
  for (const Opcode opcode : {Opcode::div, Opcode::fmod, Opcode::remainder}) {
    Program program{.inputs = {at::full({3}, least, at::kLong), at::full({3}, -1, at::kLong)},
                    .compute = at::kLong};
    const Tensor out = program.write(at::empty({3}, at::kLong), program.add(opcode, 0, 1));
    run("map", program.over({3}));
    CHECK(out[0].item<std::int64_t>() == (opcode == Opcode::div ? least : 0));
    program.inputs[1][2] = 0;
    CHECK(error_of("map", program.over({3})) == "integer division by zero");
  }
}

TEST_CASE("a copy converts as Tensor.to does") {
  Dice dice;
  const std::array types{at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong,
                         at::kInt,   at::kShort,  at::kChar, at::kByte,     at::kBool};
  for (const auto from : types) {
    for (const auto to : types) {
      const Tensor x = dice.scrambled((normal({37, 45}).relu() * 20).to(from));
      Program program{.inputs = {x}, .compute = from == at::kDouble ? at::kDouble : at::kFloat};
      program.compute = x.is_floating_point() || dice.flip() ? program.compute : at::kLong;
      const Tensor out = program.write(dice.scrambled(at::zeros(x.sizes(), to)), 0);
      run("map", program.over(x.sizes()));
      CHECK_MESSAGE(out.equal(x.to(to)), from, " to ", to);
    }
  }
}

Tensor sunk(const Tensor& value, const Tensor& before, Sink sink) {
  Tensor result = value;
  const bool sums = sink == Sink::sum || sink == Sink::sum_into;
  const bool largest = sink == Sink::max || sink == Sink::max_into;
  for (std::int64_t dim = 0; dim < value.dim(); ++dim) {
    if (before.size(dim) == 1) {
      result = sums      ? result.sum(dim, true)
               : largest ? result.amax(dim, true)
                         : result.amin(dim, true);
    }
  }
  if (sink < Sink::sum_into) {
    return result;
  }
  return sums ? result + before : largest ? result.maximum(before) : result.minimum(before);
}

/// A random program, and what ATen makes of it. Its values are small integers, so all is exact.
class RandomMap {
 public:
  explicit RandomMap(Dice& dice) : dice_(dice) {
    for (std::int64_t rank = dice.between(0, 5), room = 60000; rank > 0; --rank) {
      shape_.push_back(std::min(room, dice.pick({1, 2, 3, 5, 16, 17, 48, 197, 512, 1100})));
      room /= shape_.back();
    }
    program_.compute = dice.pick(std::array{at::kFloat, at::kFloat, at::kDouble, at::kLong});
    for (std::int64_t i = dice.between(1, 4); i > 0; --i) {
      const Tensor input = small(dice.flip() ? shape_ : partial_shape());
      program_.inputs.push_back(dice.between(0, 4) == 0 ? input.expand(shape_) : input);
      values_.push_back(input.to(at::kDouble, false, true).expand(shape_));
    }
    program_.constants = {2};
    values_.push_back(at::full(shape_, 2, at::kDouble));
    for (std::int64_t i = dice.between(0, 6); i > 0; --i) {
      const Opcode opcode = dice.pick(std::array{Opcode::add, Opcode::sub, Opcode::neg, Opcode::lt,
                                                 Opcode::maximum, Opcode::where});
      const Ints from{any_register(), any_register(), any_register()};
      program_.add(opcode, from[0], from[1], from[2]);
      values_.push_back(reference(opcode, values_[from[0]], values_[from[1]], values_[from[2]]));
    }
    for (std::int64_t i = 0, count = dice.between(1, 4); i < count; ++i) {
      add_output(i);
    }
  }

  void check() const {
    INFO("shape ", at::IntArrayRef(shape_));
    CHECK(run("map", program_.over(shape_)) <=
          bytes_of(map_scratch(shape_of(values_[0]), reduced_)));
    for (std::size_t i = 0; i < expected_.size(); ++i) {
      CHECK(program_.outputs[i].to(at::kDouble).equal(expected_[i]));
    }
  }

 private:
  std::int64_t any_register() { return dice_.between(0, std::ssize(values_) - 1); }

  Tensor small(const Ints& sizes) {
    const auto type = dice_.between(0, 3) == 0 ? at::kInt : program_.compute;
    const Tensor values = at::randint(-3, 4, sizes, type);
    return dice_.flip() ? values : dice_.scrambled(values);
  }

  Ints partial_shape() {
    Ints sizes = shape_;
    for (std::int64_t& size : sizes) {
      size = dice_.flip() ? size : 1;
    }
    return sizes;
  }

  void add_output(std::int64_t number) {
    const auto sink = dice_.flip() ? Sink::assign : static_cast<Sink>(dice_.between(1, 6));
    Tensor output = small(sink == Sink::assign ? shape_ : partial_shape());
    if (sink != Sink::assign) {
      reduced_.push_back(shape_of(output));
    } else if (number < std::ssize(program_.inputs)) {
      const Tensor& input = program_.inputs[number];
      if (input.sizes() == shape_ && input.is_non_overlapping_and_dense()) {
        output = input;
      }
    }
    const std::int64_t source = any_register();
    expected_.push_back(sunk(values_[source], output.to(at::kDouble), sink));
    program_.write(output, source, sink);
  }

  Dice& dice_;
  Ints shape_;
  Program program_;
  std::vector<Tensor> values_;
  std::vector<Tensor> expected_;
  std::vector<Shape> reduced_;
};

TEST_CASE("random programs agree with ATen in any layout, in place too, within their scratch") {
  Dice dice;
  // Rounds differ in the CPU's threads, and each compiles about 70 kernels for a GPU.
  for (int round = 0; round < (runs_gpu_forms() ? 2 : 12); ++round) {
    dice.vary_threads();
    for (int trial = 0; trial < 50; ++trial) {
      INFO("round ", round, ", trial ", trial);
      RandomMap(dice).check();
    }
  }
}

TEST_CASE("long sums lose nothing") {
  constexpr std::int64_t kRows = std::int64_t{1} << 22U;
  for (const Ints& kept : {Ints{1, 1}, Ints{1, 64}}) {
    Program program{.inputs = {at::full({1, 64}, 0.1F)}};
    const Tensor sum = program.write(at::empty(kept), 0, Sink::sum);
    run("map", program.over({kRows, 64}));
    CHECK(sum.sum().item<double>() == doctest::Approx(0.1 * kRows * 64).epsilon(1e-6));
  }
}

TEST_CASE("NaN wins a maximum and a minimum") {
  for (const Ints& kept : {Ints{40, 1}, Ints{1, 70}, Ints{1, 1}}) {
    for (const Sink sink : {Sink::max, Sink::min}) {
      Program program{.inputs = {normal({40, 70})}};
      program.inputs[0][3][20] = std::nan("");
      program.inputs[0][39][69] = std::nan("");
      const Tensor out = program.write(at::zeros(kept), 0, sink);
      run("map", program.over({40, 70}));
      CHECK(close(out, sunk(program.inputs[0], out, sink)));
    }
  }
}

TEST_CASE("a reduction of nothing gives its identity") {
  Program program{.inputs = {at::empty({0, 2})}};
  const Tensor sum = program.write(at::ones({1, 2}), 0, Sink::sum);
  const Tensor top = program.write(at::ones({1, 2}), 0, Sink::max);
  const Tensor kept = program.write(at::ones({1, 2}), 0, Sink::sum_into);
  program.write(at::empty({0, 2}), 0);
  run("map", program.over({0, 2}));
  CHECK(sum.equal(at::zeros({1, 2})));
  CHECK(top.equal(at::full({1, 2}, -kInfinity)));
  CHECK(kept.equal(at::ones({1, 2})));
}

TEST_CASE("a broken program is refused") {
  const auto error_with = [](const std::function<void(Program&)>& damage) {
    Program program{.inputs = {at::ones({4})}};
    program.write(at::empty({4}), program.add(Opcode::exp, 0));
    damage(program);
    return error_of("map", program.over({4}));
  };
  CHECK(error_with([](Program&) {}) == "");
  CHECK(error_with([](Program& p) { p.code[0] = 200; }) == "map has no opcode 200");
  CHECK(error_with([](Program& p) { p.code[1] = 1; }) == "map reads register 1 before it is set");
  CHECK(error_with([](Program& p) { p.code.pop_back(); }) ==
        "map's code ends within an instruction");
  CHECK(error_with([](Program& p) { p.sinks[0] = 2; }) == "map has no register 2");
  CHECK(error_with([](Program& p) { p.sinks[1] = 7; }) == "map has no sink 7");
  CHECK(error_with([](Program& p) { p.sinks.clear(); }) == "map needs one sink for each output");
  CHECK(error_with([](Program& p) { p.compute = at::kHalf; }) == "map cannot compute in f16");
  CHECK(error_with([](Program& p) { p.compute = at::kLong; }).ends_with("does not take integers"));
  CHECK(error_with([](Program& p) { p.constants.resize(64, 1); }).ends_with("64 registers"));
  CHECK(error_with([](Program& p) { p.inputs[0] = at::ones({3}); }) ==
        "map cannot broadcast f32[3] to f32[4]");
  CHECK(error_with([](Program& p) { p.outputs[0] = at::ones({1}); }) ==
        "map cannot write f32[4] to f32[1]");
  CHECK(error_with([](Program& p) {
          p.outputs[0] = at::ones({1}).expand({4});
        }).ends_with("overlaps itself"));
}

TEST_CASE("moments stay accurate far from zero, and parts merge into the whole") {
  Dice dice;
  for (const auto type : kFloatingTypes) {
    for (const Ints& dims : {Ints{2}, Ints{0, 1}, Ints{0, 1, 2}}) {
      dice.vary_threads();
      const Tensor x =
          dice.scrambled((normal({50, 48, 48}) + (type == at::kFloat ? 1000 : 5)).to(type));
      const auto [variance, mean] = at::var_mean(x.to(at::kDouble), dims, false, true);
      const auto moments_of = [&](const Tensor& part) {
        const Tensor blank = at::empty(mean.sizes(), type == at::kDouble ? type : at::kFloat);
        std::array results{blank, blank.clone()};
        CHECK(run("moments", {results[0], results[1], part}) <=
              bytes_of(moments_scratch(shape_of(part), shape_of(mean))));
        return results;
      };
      const auto whole = moments_of(x);
      CHECK(close(whole[0], mean));
      CHECK(close(whole[1], variance));

      const Tensor merged = at::full_like(at::stack(whole), std::nan(""));
      for (const auto& [seen, added] : {std::pair{0, 30}, std::pair{30, 18}}) {
        const auto part = moments_of(x.narrow(dims.back(), seen, added));
        run("merge_moments", {merged[0], merged[1], part[0], part[1], seen, added});
      }
      CHECK(close(merged[0], mean));
      CHECK(merged[1].to(at::kDouble).allclose(variance, 2e-4));
    }
  }
}

}  // namespace
}  // namespace koila::testing
