#include "tools/driver/calibrate/calibrate.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/ones.h>
#include <c10/core/InferenceMode.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <vector>

#include "runtime/cost/measured_rates.h"
#include "runtime/cost/simulate.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/plan/pointwise.h"

namespace koila {
namespace {

constexpr double kSecondsWorthMeasuring = 0.5;
/// A network has strided, pointwise and narrow convolutions, which are slower than the one timed.
constexpr double kConvolutionEfficiency = 0.8;
constexpr std::size_t kTrials = 5;
constexpr std::size_t kMostTrials = 12;
/// In seconds. A kernel that is so slow here is not tried again.
constexpr double kLongTrial = 0.1;

std::int64_t preemptions() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return usage.ru_nivcsw;
}

/// Times kernels as a plan calls them. Each rate is what explains a time, given the earlier rates.
class Calibration {
 public:
  explicit Calibration(const Machine& machine)
      : rates_(cost_model_of(machine)),
        device_(machine.cuda ? at::kCUDA : at::kCPU),
        scale_(machine.cuda ? 32 : std::min(machine.threads, 16)) {}

  [[nodiscard]] bool was_busy() const { return busy_; }

  CostModel run() {
    // A plan counts 4 flops for a simple instruction, and 30 for a transcendental one.
    const std::vector chain{Opcode::mul, Opcode::add, Opcode::sub, Opcode::mul, Opcode::add,
                            Opcode::exp, Opcode::mul, Opcode::add, Opcode::sub};
    // The least call that wakes every thread.
    rates_.call_seconds = seconds_of_map(chain, scale_ << 13U, 100);
    const auto near = static_cast<std::int64_t>(std::min(rates_.cache_bytes, 16e6)) / 8;
    const std::int64_t far = std::int64_t{1} << 23U;
    rates_.cache_bytes_per_second = rate(8 * near, seconds_of_map({Opcode::neg}, near, 10), 0);
    rates_.memory_bytes_per_second = rate(8 * far, seconds_of_map({Opcode::neg}, far, 1), 0);
    rates_.map_flops_per_second = rate(62 * near, seconds_of_map(chain, near, 4), 8 * near);
    for (const DType dtype : {DType::f32, DType::f64, DType::f16, DType::bf16})
      rates_.product_flops_per_second.at(static_cast<std::size_t>(dtype)) = product_rate(dtype);
    rates_.convolution_flops_per_second = kConvolutionEfficiency * convolution_rate();
    rates_.measured = true;
    return rates_;
  }

 private:
  using Numbers = std::vector<std::int64_t>;

  [[nodiscard]] at::Tensor ones(at::IntArrayRef shape, DType dtype = DType::f32) const {
    return at::ones(shape, at::TensorOptions(device_).dtype(scalar_type_of(dtype)));
  }

  /// The median of the trials in which no other process took a core from this one.
  double seconds_of(const char* op, const at::Tensor& out, const torch::jit::Stack& arguments,
                    int calls = 1) {
    const c10::OperatorHandle kernel = c10::Dispatcher::singleton().findSchemaOrThrow(op, "");
    const at::Tensor first = out.as_strided({}, {});
    std::vector<double> clean;
    double least = HUGE_VAL;
    for (std::size_t trial = 0; trial <= kMostTrials && clean.size() < kTrials; ++trial) {
      const std::int64_t before = preemptions();
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < calls; ++i) {
        torch::jit::Stack stack = arguments;
        kernel.callBoxed(stack);
      }
      first.item();  // waits for a GPU
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
      least = std::min(least, time.count() / calls);
      if (time.count() > kLongTrial && trial > 0) return least;
      if (trial > 0 && preemptions() == before) clean.push_back(time.count() / calls);
    }
    busy_ = busy_ || clean.size() < kTrials;
    std::ranges::sort(clean);
    return clean.size() < kTrials ? least : clean[kTrials / 2];
  }

  [[nodiscard]] double rate(double amount, double seconds, double cached_bytes) const {
    const double rest = rates_.call_seconds + (cached_bytes / rates_.cache_bytes_per_second);
    return amount / std::max(seconds - rest, seconds / 4);
  }

  /// Each instruction works on the result of the last.
  double seconds_of_map(const std::vector<Opcode>& chain, std::int64_t count, int calls) {
    Numbers code;
    std::int64_t last = 0;
    for (const Opcode opcode : chain)
      code.insert(code.end(), {static_cast<std::int64_t>(opcode), last++, 0, 0});
    const at::Tensor out = ones({count});
    return seconds_of("koila::map", out,
                      {std::vector{out}, std::vector{ones({count})}, Numbers{count}, at::kFloat,
                       code, c10::impl::GenericList(c10::NumberType::get()),
                       Numbers{last, static_cast<std::int64_t>(Sink::assign)}},
                      calls);
  }

  /// This and the convolution are weights' gradients, since forward kernels are the fastest.
  double product_rate(DType dtype) {
    const std::int64_t rows = 192 * scale_;
    const std::int64_t width = device_ == at::kCUDA ? 2048 : 768;
    const at::Tensor out = ones({width, width}, dtype);
    const double seconds =
        seconds_of("koila::matmul", out,
                   {out, ones({rows, width}, dtype).t(), ones({rows, width}, dtype), {}, false});
    return rate(2 * rows * width * width, seconds,
                ((2 * rows) + width) * width * element_bytes(dtype));
  }

  double convolution_rate() {
    constexpr std::int64_t kChannels = 32;
    const at::Tensor x = ones({scale_, 112, 112, kChannels}).permute({0, 3, 1, 2});
    const at::Tensor out = ones({kChannels, kChannels, 3, 3});
    const Numbers one{1, 1};
    const double seconds =
        seconds_of("koila::conv_weight_grad", out, {out, x, x.clone(), one, one, one, 1, false});
    return rate(2 * x.numel() * kChannels * 9, seconds, 8 * x.numel());
  }

  CostModel rates_;
  at::DeviceType device_;
  std::int64_t scale_;  // of the work, so that every core has some
  bool busy_ = false;
};

}  // namespace

CostModel calibrate(const Machine& machine) {
  if (const CostModel known = known_rates(machine); known.measured) return known;
  const c10::InferenceMode plain;
  const c10::impl::ExcludeDispatchKeyGuard keys(c10::autocast_dispatch_keyset | c10::python_ks);
  Calibration calibration(machine);
  const CostModel rates = calibration.run();
  if (!calibration.was_busy()) keep_rates(machine, rates);
  return rates;
}

void calibrate_for(const Plan& plan) {
  const Setting setting{plan, plan.main, hints_of(plan), this_machine(false)};
  if (plan.device != "cpu" || known_rates(setting.machine).measured) return;
  const auto choice = fastest_fit(setting, plan.budget_bytes);
  if (choice && choice->seconds >= kSecondsWorthMeasuring) calibrate(setting.machine);
}

}  // namespace koila
