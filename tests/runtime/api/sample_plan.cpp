#include "tests/runtime/api/sample_plan.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/zeros.h>

#include <utility>
#include <vector>

#include "runtime/api/run_plan.h"
#include "runtime/cost/scratch.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/plan/pointwise.h"
#include "tests/support/test_device.h"

namespace koila::sample {
namespace {

using Views = std::vector<View>;

struct Instruction {
  Opcode opcode;
  std::int64_t a = 0;
  std::int64_t b = 0;
};

View matrix(BufferId id, const Size& rows, const Size& columns) {
  return {id, 0, {rows, columns}, {columns, 1}};
}

View transposed(const View& m) {
  return {m.buffer, m.offset, {m.shape[1], m.shape[0]}, {m.strides[1], m.strides[0]}};
}

/// This chunk's rows.
View rows(BufferId id, const Size& columns = kWidth) {
  return {id, start_symbol(0) * columns, {length_symbol(0), columns}, {columns, 1}};
}

class Writer {
 public:
  Writer(const Variant& variant, bool training) : variant_(variant), training_(training) {
    const DType type = variant.dtype;
    x_ = buffer("x", Role::input, type, {n_, kWidth});
    w_ = buffer("w", Role::parameter, type, {kWidth, kWidth});
    if (variant.kind == Kind::own_loss) {
      target_ = buffer("target", Role::input, DType::i64, {n_});
      table_ = buffer("table", Role::parameter, type, {kClasses, kWidth});
      result_ = buffer("loss", Role::loss, DType::f32, {});
      if (variant.output_beside_loss) beside_ = buffer("y", Role::output, type, {n_, kWidth});
    } else {
      result_ = buffer("y", Role::output, type, {n_, kWidth});
    }
    if (!training) return;
    total_ = buffer("total", Role::state, DType::f32, {kWidth});
    next_total_ = buffer("total", Role::update, DType::f32, {kWidth});
    dw_ = buffer("w", Role::gradient, accumulator_type(type), {kWidth, kWidth});
    dx_ = buffer("x", Role::input_gradient, type, {n_, kWidth});
    if (variant.noise) seed_ = buffer("seed", Role::seed, DType::i64, {2});
    if (variant.kind == Kind::callers_loss) {
      dy_ = buffer("y", Role::output_gradient, type, {n_, kWidth});
    }
  }

  Program write() {
    if (training_ && variant_.kind == Kind::callers_loss) schedule(true);
    schedule(false);
    return program_;
  }

 private:
  BufferId buffer(const char* name, Role role, DType dtype, Shape shape) {
    program_.buffers.push_back({name, role, dtype, std::move(shape)});
    return static_cast<BufferId>(program_.buffers.size() - 1);
  }

  View temporary(DType dtype, const Size& height = length_symbol(0), const Size& width = kWidth) {
    schedule_.temporaries.push_back({"temporary", Role::temporary, dtype, {height * width}});
    const std::size_t id = program_.buffers.size() + schedule_.temporaries.size() - 1;
    return matrix(static_cast<BufferId>(id), height, width);
  }

  void call(const char* op, std::vector<Argument> arguments, Views results = {},
            const Size& scratch = 0) {
    block_.emplace_back(Call{op, std::move(arguments), std::move(results), scratch, 0, "/layer"});
  }

  /// Sends the last register to `out`.
  void map(const View& out, Sink sink, const Views& inputs, const std::vector<Scalar>& constants,
           const std::vector<Instruction>& instructions = {}) {
    const Shape& shape = inputs.empty() ? out.shape : inputs.front().shape;
    Shape code;
    for (const auto& [opcode, a, b] : instructions) {
      code.insert(code.end(), {static_cast<std::int64_t>(opcode), a, b, 0});
    }
    const auto registers =
        static_cast<std::int64_t>(inputs.size() + constants.size() + instructions.size());
    call("koila::map",
         {Views{out}, inputs, shape, DType::f32, code, constants,
          Shape{registers - 1, static_cast<std::int64_t>(sink)}},
         {},
         map_scratch(shape,
                     sink == Sink::assign ? std::vector<Shape>() : std::vector<Shape>{out.shape}));
  }

  void matmul(const View& out, const View& a, const View& b, bool accumulate) {
    call("koila::matmul", {out, a, b, {}, accumulate}, {},
         matmul_scratch(variant_.dtype, out.shape, a.shape[1]));
  }

  void add_noise(const View& values) {
    if (!variant_.noise || !training_) return;
    const Size start = start_symbol(0);
    const Size length = length_symbol(0);
    const BufferId row = temporary(DType::i64, length, 1).buffer;
    const View columns{temporary(DType::i64, 1).buffer, 0, {kWidth}, {1}};
    const View noise = temporary(DType::f32);
    call("aten::arange.start", {start, start + length, DType::i64}, {{row, 0, {length}, {1}}});
    call("aten::arange", {Size(kWidth), DType::i64}, {columns});
    call("koila::uniform",
         {noise, View{seed_, 0, {2}, {1}}, matrix(row, length, 1), columns, Size(0)});
    map(values, Sink::assign, {values, noise}, {}, {{Opcode::mul, 0, 1}});
  }

  View forward() {
    const View h = temporary(variant_.dtype);
    View y = temporary(variant_.dtype);
    matmul(h, rows(x_), matrix(w_, kWidth, kWidth), false);
    add_noise(h);
    call("aten::tanh", {h}, {y});
    return y;
  }

  /// dh = (dy - dy * y * y) / divisor
  void backward(const View& y, const View& dy, const Size& divisor) {
    const View dh = temporary(variant_.dtype);
    map(dh, Sink::assign, {y, dy}, {divisor},
        {{Opcode::mul, 0, 0}, {Opcode::mul, 1, 3}, {Opcode::sub, 1, 4}, {Opcode::div, 5, 2}});
    add_noise(dh);
    matmul(matrix(dw_, kWidth, kWidth), transposed(rows(x_)), dh, true);
    matmul(rows(dx_), dh, transposed(matrix(w_, kWidth, kWidth)), false);
  }

  void end_block() {
    schedule_.body.insert(schedule_.body.end(), block_.begin(), block_.end());
    block_.clear();
  }

  void end_sweep() {
    schedule_.body.emplace_back(
        Sweep{schedule_.sweep_count++, "N", n_, "", std::exchange(block_, {})});
  }

  void schedule(bool keep) {
    const bool own_loss = variant_.kind == Kind::own_loss;
    const View loss = matrix(result_, 1, 1);
    const View next_total = matrix(next_total_, 1, kWidth);
    if (own_loss) map(loss, Sink::assign, {}, {0.0});
    if (training_) {
      map(matrix(dw_, kWidth, kWidth), Sink::assign, {}, {0.0});
      map(next_total, Sink::assign, {matrix(total_, 1, kWidth)}, {});
    }
    end_block();

    const View y = forward();
    const View kept = keep ? rows(temporary(variant_.dtype, n_).buffer) : View();
    if (training_) map(next_total, Sink::sum_into, {rows(x_)}, {});
    if (own_loss) {
      const View wanted = temporary(variant_.dtype);
      call("koila::take",
           {wanted, matrix(table_, kClasses, kWidth), Size(0), rows(target_, 1), {}});
      map(loss, Sink::sum_into, {y, wanted}, {n_}, {{Opcode::mul, 0, 1}, {Opcode::div, 3, 2}});
      if (variant_.output_beside_loss) map(rows(beside_), Sink::assign, {y}, {});
      if (training_) backward(y, wanted, n_);
    } else {
      map(rows(result_), Sink::assign, {y}, {});
      if (keep) map(kept, Sink::assign, {y}, {});
    }
    end_sweep();

    if (training_ && !own_loss) {
      schedule_.body.emplace_back(Pause{});
      backward(keep ? kept : forward(), rows(dy_), 1);
      end_sweep();
    }
    program_.schedules.push_back(std::exchange(schedule_, {}));
  }

  Variant variant_;
  bool training_;
  Size n_ = Symbol("N");
  Program program_;
  Schedule schedule_;
  Block block_;
  BufferId x_{}, w_{}, target_{}, table_{}, result_{}, beside_{}, total_{}, next_total_{};
  BufferId dw_{}, dx_{}, dy_{}, seed_{};
};

/// Numbers in [-1, 1] with no pattern that matters, and with no use of LibTorch's generator.
at::Tensor scattered(std::int64_t height, double phase, DType dtype) {
  const at::Tensor index = at::arange(height * kWidth, at::kDouble).view({height, kWidth});
  return index.square().add(phase).sin().to(device(), scalar_type_of(dtype));
}

}  // namespace

std::string device() { return test_device(); }

Plan plan(const Variant& variant) {
  const bool training = variant.kind != Kind::inference;
  Plan plan{.model = "sample.onnx", .device = device(), .budget = "1GiB", .hints = {{"N", 8}}};
  plan.main = Writer(variant, training).write();
  if (training) plan.eval = Writer(variant, false).write();
  return plan;
}

NamedTensors weights(const Variant& variant) {
  return {{"w", scattered(kWidth, 1, variant.dtype).div(8)},
          {"table", scattered(kClasses, 2, variant.dtype)},
          {"total", at::zeros({kWidth})}};
}

NamedTensors batch(std::int64_t n, const Variant& variant) {
  return {{"x", scattered(n, static_cast<double>(n), variant.dtype)},
          {"target", at::arange(n).remainder(kClasses).to(c10::Device(device()))}};
}

NamedShapes shapes(std::int64_t n) { return {{"x", {n, kWidth}}, {"target", {n}}}; }

Runner runner(const Variant& variant, const RunnerOptions& options) {
  return Runner(make_engine(plan(variant), weights_from(weights(variant)), options));
}

Runner tight_runner(const Variant& variant, std::int64_t n, std::int64_t spare) {
  const std::int64_t least = runner(variant, {}).required_bytes(shapes(n));
  return runner(variant, {.budget = std::to_string(least + spare)});
}

at::Tensor output(const at::Tensor& x, const at::Tensor& w) { return x.mm(w).tanh(); }

at::Tensor loss(const NamedTensors& batch, const at::Tensor& w) {
  const at::Tensor wanted = weights().at("table").index_select(0, batch.at("target"));
  return output(batch.at("x"), w).mul(wanted).sum(1).mean();
}

at::Tensor leaf_weight() { return weights().at("w").requires_grad_(); }

double error(const at::Tensor& actual, const at::Tensor& wanted) {
  const at::Tensor exact = wanted.detach().to(at::kCPU, at::kDouble);
  if (!actual.defined() || actual.sizes() != wanted.sizes()) return 1;
  return actual.detach().cpu().sub(exact).norm().div(exact.norm()).item<double>();
}

}  // namespace koila::sample
