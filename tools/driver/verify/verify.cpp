#include "tools/driver/verify/verify.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iostream>

#include "runtime/api/process.h"
#include "runtime/api/run_plan.h"
#include "runtime/cost/placement.h"
#include "runtime/execute/tensor_file.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/plan/plan_file.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/printable.h"
#include "tools/driver/compile/compile.h"
#include "tools/driver/report/largest_size.h"
#include "tools/driver/report/report.h"
#include "tools/driver/verify/difference.h"

namespace koila {
namespace {

constexpr double kTolerance = 1e-3;
constexpr double kTolerance16Bit = 5e-2;
constexpr double kMostNoise = 0.1;  // a larger error is never put down to rounding

std::int64_t floor_of(const Plan& plan) { return floor_with_parts(setting_of(plan)); }

WeightSource weights_in(const Compiled& compiled) {
  return [&compiled](const Buffer& buffer, const at::Tensor& into) {
    const auto found = std::ranges::find(compiled.weights, buffer.name, &Weight::name);
    if (found == compiled.weights.end() || found->data.bytes.size() != into.nbytes()) {
      fail("the model has no weight '", buffer.name, "' of shape ", buffer.shape);
    }
    std::ranges::copy(found->data.bytes, memory_of(into).begin());
  };
}

/// Lowers the hints until the whole step fits, in the order in which the inputs have them: so the
/// batch first, though not below two, which chunks need.
void shrink(Plan& whole, std::int64_t budget) {
  for (const Buffer& buffer : whole.main.buffers) {
    if (buffer.role != Role::input) continue;
    for (const Size& size : buffer.shape) {
      for (const Symbol& symbol : size.symbols()) {
        if (floor_of(whole) <= budget) return;
        std::int64_t& hint = whole.hints.at(symbol.name());
        const std::int64_t fitting = largest_size(whole, symbol.name(), budget, hint).size;
        const std::int64_t lowered =
            fitting >= 2 ? fitting : largest_size(whole, symbol.name(), INT64_MAX, 2).size;
        if (lowered > 0) hint = std::min(hint, lowered);
      }
    }
  }
  if (floor_of(whole) <= budget) return;
  fail("the whole step takes ", format_bytes(floor_of(whole)),
       " even for a small batch, and --whole-budget is ", format_bytes(budget),
       ". Try smaller sizes with --dim.");
}

/// The example, cut to the plan's hints. What it lacks is random: integers are 0 or 1, which any
/// embedding, mask or set of classes takes, and the rest lie between those.
NamedTensors inputs_for(const Plan& plan, const std::filesystem::path& example) {
  const NamedTensors given = example.empty() ? NamedTensors() : map_tensors(example).tensors;
  const at::Generator random = at::detail::createCPUGenerator(0);
  NamedTensors inputs;
  for (const Buffer& buffer : plan.main.buffers) {
    if (buffer.role != Role::input && buffer.role != Role::output_gradient) continue;
    const std::string name = buffer.role == Role::input ? buffer.name : "grad/" + buffer.name;
    const std::vector<std::int64_t> shape = evaluate(buffer.shape, hints_of(plan));
    at::Tensor tensor;
    if (given.contains(name)) {
      tensor = given.at(name);
      for (std::int64_t d = 0; d < std::min(tensor.dim(), std::ssize(shape)); ++d)
        tensor = tensor.slice(d, 0, shape[d]);
    } else {
      tensor = at::empty(shape, scalar_type_of(buffer.dtype));
      tensor =
          is_floating(buffer.dtype) ? tensor.uniform_(0, 1, random) : tensor.random_(2, random);
    }
    inputs[name] = tensor.contiguous();
  }
  return inputs;
}

RunReport run_once(Plan plan, const WeightSource& weights, const NamedTensors& inputs,
                   std::int64_t budget) {
  Runner runner(make_engine(std::move(plan), weights,
                            {.budget = std::to_string(budget), .optimizer = "none"}));
  return run_step(runner, inputs);
}

/// A budget that holds the whole step would test nothing, so this is then a smaller one.
std::int64_t budget_to_test(const Plan& plan, std::int64_t whole_bytes) {
  const std::int64_t floor = floor_of(plan);
  if (plan.budget_bytes < whole_bytes) return plan.budget_bytes;
  const double between = std::sqrt(static_cast<double>(floor) * static_cast<double>(whole_bytes));
  return std::max(floor, static_cast<std::int64_t>(between));
}

double default_tolerance(const Plan& plan, bool tf32) {
  if (tf32 && plan.device != "cpu") return kTolerance16Bit;  // it has float16's digits
  const auto is_16_bit = [](const Buffer& buffer) {
    return buffer.dtype == DType::f16 || buffer.dtype == DType::bf16;
  };
  const bool any = std::ranges::any_of(plan.main.buffers, is_16_bit) ||
                   std::ranges::any_of(plan.main.schedules.at(0).temporaries, is_16_bit);
  return any ? kTolerance16Bit : kTolerance;
}

void print_run(const char* name, const RunReport& run) {
  std::cout << "  " << name << format_bytes(run.planned_peak_bytes) << " planned, "
            << format_bytes(run.peak_bytes) << " measured, " << run.chunks << " chunks\n";
}

/// The same weights, with each parameter's elements moved by about one unit in the last place.
WeightSource nudged(WeightSource weights) {
  return [weights = std::move(weights), random = at::detail::createCPUGenerator(1)](
             const Buffer& buffer, const at::Tensor& into) {
    weights(buffer, into);
    if (buffer.role != Role::parameter) return;
    into.nextafter_(at::empty_like(into).uniform_(-1, 1, random));
  };
}

struct Tolerance {
  double value = 0;
  double gradient = 0;

  [[nodiscard]] bool refuses(const Difference& difference) const {
    return difference.error > (difference.name.starts_with("grad/") ? gradient : value);
  }
};

void judge(const std::vector<Difference>& found, const Tolerance& tolerance,
           const RunReport& chunked, const RunReport& whole) {
  std::cout << "Relative errors\n";
  for (const Difference& each : found) {
    std::cout << concat("  ", std::setw(7), std::scientific, std::setprecision(1), each.error, "  ")
              << printable(each.name) << (tolerance.refuses(each) ? "  MISMATCH\n" : "\n");
  }
  std::cout << "Peak memory\n";
  print_run("chunked  ", chunked);
  print_run("whole    ", whole);

  for (const auto& [name, tensor] : whole.tensors) {
    if (!tensor.isnan().any().item<bool>()) continue;
    fail("'", printable(name),
         "' has a NaN even when the step runs whole. Give --example real data.");
  }
  std::string limit = concat(tolerance.value);
  if (tolerance.gradient > tolerance.value) {
    limit += concat(" (", std::setprecision(2), tolerance.gradient, " for gradients)");
  }
  const auto refused = [&](const Difference& each) { return tolerance.refuses(each); };
  if (const auto worst = std::ranges::find_if(found, refused); worst != found.end()) {
    fail(std::ranges::count_if(found, refused), " of ", found.size(),
         " tensors differ by more than ", limit, ", and '", printable(worst->name), "' most");
  }
  if (chunked.restarts > 0) {
    fail("the step took more memory than was planned, and had to restart with smaller chunks");
  }
  std::cout << "All " << found.size() << " tensors agree within " << limit << ".\n";
}

}  // namespace

void verify_model(const VerifyOptions& options) {
  set_up_process(options.tf32);
  CompileOptions compiling = options.compile;
  compiling.with_eval = false;
  compiling.optimizer = "none";
  Compiled chunked;
  WeightSource chunked_weights = weights_in(chunked);
  if (options.plan.empty()) {
    chunked = compile(options.model, compiling);
  } else {
    PlanFile file = read_plan(options.plan);
    chunked_weights = weights_beside(options.plan, file);
    chunked.plan = std::move(file.plan);
    chunked.plan.eval.reset();
    chunked.plan.optimizer = Optimizer::none;
    compiling.device = chunked.plan.device;
  }
  Plan& plan = chunked.plan;
  if (plan.pinned_chunk)
    fail(
        "with --batchnorm ghost, chunks change the result on purpose, so there is nothing to "
        "verify");

  compiling.unchunked = true;
  compiling.budget = kAmpleBudget;
  Compiled whole = compile(options.model, compiling);
  for (auto& [name, hint] : whole.plan.hints) {
    if (!plan.hints.contains(name))
      fail(options.plan.string(), " is not from this model and these options: it has no size '",
           name, "'");
    if (compiling.example.empty() && compiling.dims.empty()) hint = plan.hints[name];
  }
  const std::int64_t whole_budget = MemoryBudget(options.whole_budget, plan.device).bytes();
  shrink(whole.plan, whole_budget);

  std::cout << printable(plan.model) << " on "
            << (compiling.example.empty() ? "generated inputs" : compiling.example.string());
  for (const auto& [name, size] : whole.plan.hints) {
    std::cout << ", " << name << " = " << size;
    if (const std::int64_t planned = std::exchange(plan.hints[name], size); planned != size)
      std::cout << " (not " << planned << ")";
  }
  const std::int64_t budget = budget_to_test(plan, floor_of(whole.plan));
  std::cout << ", chunked in " << format_bytes(budget) << '\n' << std::flush;

  const NamedTensors inputs = inputs_for(whole.plan, compiling.example);
  const RunReport expected = run_once(whole.plan, weights_in(whole), inputs, whole_budget);
  RunReport actual = run_once(plan, chunked_weights, inputs, budget);
  const std::vector<Difference> found =
      differences(std::exchange(actual.tensors, {}), expected.tensors);

  const double allowed = options.tolerance.value_or(default_tolerance(whole.plan, options.tf32));
  Tolerance tolerance{allowed, allowed};
  // Rounding flips a few ReLUs, and a deep network makes much of that. Measure how much.
  if (!options.tolerance && found.at(0).error > allowed && found[0].error <= kMostNoise) {
    const RunReport noisy = run_once(whole.plan, nudged(weights_in(whole)), inputs, whole_budget);
    const double noise = differences(noisy.tensors, expected.tensors).at(0).error;
    std::cout << concat("Changing the last bit of each weight moves the whole step's results by ",
                        std::setprecision(2), noise, ".\n");
    tolerance.gradient = std::max(allowed, std::min(2 * noise, kMostNoise));
  }
  judge(found, tolerance, actual, expected);
}

}  // namespace koila
