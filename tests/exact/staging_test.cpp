// Random graphs with every buffer spilled that can be, so that each kind of view is staged.

#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <deque>
#include <functional>

#include "compiler/ir/text.h"
#include "passes/lower/lower.h"
#include "passes/schedule/schedule.h"
#include "runtime/cost/placement.h"
#include "runtime/execute/execution.h"
#include "tests/exact/checked_run.h"
#include "tests/exact/random_graph.h"
#include "tests/exact/reference.h"
#include "tests/support/scratch_folder.h"
#include "tests/support/test_device.h"

namespace koila {
namespace {

/// Copies as late as the order allows, which a GPU is free to do. A missing wait gives stale data.
class LateCopyStreams final : public CopyStreams {
 public:
  LateCopyStreams() = default;
  ~LateCopyStreams() override {
    for (int stream_index = 0; stream_index < kCopyStreams; ++stream_index)
      order(stream_index, kKernels);
  }

  [[nodiscard]] bool overlap() const override { return true; }
  void copy(int stream_index, const Transfer& transfer, std::byte* staged) override {
    jobs_.at(stream_index).emplace_back([=] {
      copy_part(transfer, 0, {staged, staged + transfer.strided.bytes});
    });
  }
  void order(int first, int then) override {
    if (first == kKernels) return;  // on the CPU, they have all run
    const auto catch_up = [this, first, count = jobs_.at(first).size()] {
      while (done_.at(first) < count) jobs_.at(first)[done_.at(first)++]();
    };
    if (then == kKernels) {
      catch_up();
    } else {
      jobs_.at(then).emplace_back(catch_up);
    }
  }

 private:
  std::array<std::deque<std::function<void()>>, kCopyStreams> jobs_;
  std::array<std::size_t, kCopyStreams> done_{};
};

class LatePool final : public Pool {
 public:
  explicit LatePool(Pool& real) : real_(&real) {}
  std::unique_ptr<CopyStreams> open_copy_streams() override {
    return std::make_unique<LateCopyStreams>();
  }

  [[nodiscard]] c10::Device device() const override { return real_->device(); }
  [[nodiscard]] FreeMemory free_memory() const override { return real_->free_memory(); }
  [[nodiscard]] c10::Allocator& allocator() const override { return real_->allocator(); }
  std::unique_ptr<Scope> enter(std::shared_ptr<Account> to) override { return real_->enter(to); }
  void hand_over(const void* data) override { real_->hand_over(data); }
  c10::DataPtr allocate_host(std::int64_t bytes) override { return real_->allocate_host(bytes); }
  void trim() override { real_->trim(); }
  void synchronize() override { real_->synchronize(); }

 private:
  Pool* real_;
};

/// One step that streams all it can, with copies that overlap.
NamedTensors overlapped_step(const Plan& plan, const Graph& graph, const NamedTensors& leaves,
                             SweepStaging staging) {
  const MemoryBudget budget("1GiB", plan.device);
  Pool& real = budget.state().pool();
  LatePool late(real);
  const Weights weights(plan, weights_from(with_role(graph, leaves, true)), budget.state(), 0);
  Entry entry(plan, plan.main, real.device(), weights.bytes());
  const Request request{
      .entry = &entry,
      .key = {hints_of(plan), at::get_num_threads(), Streaming::inputs_and_outputs},
      .inputs = leaves,
      .folders = {spill_folder(plan), spill_folder(plan)}};
  NamedTensors sent_back;
  for (const auto& [name, tensor] : leaves) {
    if (name.starts_with("grad/")) sent_back[name.substr(5)] = tensor;
  }

  const c10::NoGradGuard no_grad;
  Choice choice = entry.schedule_cache().choose(request.key, 1 << 29, 1 << 30).choice;
  std::ranges::fill(choice.staging, staging);
  Execution execution(request, choice, real.device().is_cpu() ? late : real,
                      budget.state().open_account());
  const auto scope = real.enter(execution.account());
  execution.run_forward(request, weights, nullptr);
  execution.run_backward(sent_back, nullptr);
  NamedTensors results = execution.tensors(Role::loss);
  for (const auto& [role, prefix] :
       {std::pair(Role::output, "output/"), std::pair(Role::gradient, "grad/"),
        std::pair(Role::input_gradient, "grad/"), std::pair(Role::update, "state/")}) {
    for (const auto& [name, tensor] : execution.tensors(role)) results[prefix + name] = tensor;
  }
  return results;
}

void unspill_results(const Block& block, std::size_t first, std::vector<Buffer>& temporaries) {
  for (const Step& step : block) {
    if (const auto* sweep = std::get_if<Sweep>(&step)) {
      unspill_results(sweep->body, first, temporaries);
    } else if (const auto* call = std::get_if<Call>(&step)) {
      for (const View& result : call->results)
        temporaries.at(static_cast<std::size_t>(result.buffer) - first).spilled = false;
    }
  }
}

/// Beside a GPU, it spills to the host unless `to_folder`.
PlanOptions spilling_options(const Graph& graph, const ScratchFolder& folder, bool to_folder) {
  PlanOptions options = options_for(graph, true);
  options.device = test_device();
  options.spill = options.device == "cpu" || to_folder ? folder.path() : kSpillToHost;
  options.max_chunk = 3;
  options.unchunked = true;
  return options;
}

TEST_CASE("whatever is spilled, a step is right and takes the planned memory") {
  const ScratchFolder folder;
  for (std::uint32_t seed = 0; seed < 24; ++seed) {
    const Graph graph = seed % 3 == 0 ? random_image_graph(seed) : random_graph(seed, DType::f64);
    INFO("seed ", seed, "\n", to_text(graph));
    NamedTensors leaves = random_leaves(graph, seed);
    const NamedTensors wanted = reference_step(graph, leaves, true);
    const PlanOptions options = spilling_options(graph, folder, seed % 4 == 0);
    Plan plan = make_plan(graph, options).plan;

    const Graph step = make_step(graph, options);
    Strategy strategy{.cost_model = cost_model_of({})};
    if (seed % 2 == 0) {
      strategy.room = schedule(step, strategy).peak / 2;
      strategy.body_limit = 0;
    }
    Schedule& lowered = plan.main.schedules[0] = lower(schedule(step, strategy).graph);
    for (Buffer& buffer : lowered.temporaries) buffer.spilled = true;
    unspill_results(lowered.body, plan.main.buffers.size(), lowered.temporaries);
    for (Buffer& buffer : plan.main.buffers)
      buffer.spilled = buffer.role == Role::input || buffer.role == Role::output;

    checked_run(plan, graph, leaves, wanted, 1e-9);
    for (const SweepStaging staging : {SweepStaging::by_call, SweepStaging::overlapped})
      check_close(overlapped_step(plan, graph, leaves, staging), wanted, 1e-9);
  }
}

TEST_CASE("in layers, with every weight and gradient spilled, a step is right") {
  const ScratchFolder folder;
  int layered = 0;
  for (std::uint32_t seed = 100; seed < 124; ++seed) {
    const Graph graph = seed % 4 == 0 ? random_image_graph(seed) : random_graph(seed, DType::f64);
    INFO("seed ", seed, "\n", to_text(graph));
    NamedTensors leaves = random_leaves(graph, seed);
    const NamedTensors wanted = reference_step(graph, leaves, true);
    const PlanOptions options = spilling_options(graph, folder, seed % 3 == 0);
    Plan plan = make_plan(graph, options).plan;

    const Graph step = make_step(graph, options);
    Strategy strategy{.cost_model = cost_model_of({})};
    const int sweeps = lower(schedule(step, strategy).graph).sweep_count;
    place_weights(plan, this_machine(false), 0);
    for (std::size_t i = 0; i < step.leaves.size(); ++i)
      strategy.spilled_leaves.push_back(plan.main.buffers[i].spilled);
    strategy.layer_limit = seed % 2 == 0 ? 1 : 512;
    if (seed % 3 == 0) strategy.room = schedule(step, strategy).peak / 2;
    plan.main.schedules = {lower(schedule(step, strategy).graph)};
    layered += plan.main.schedules[0].sweep_count > sweeps ? 1 : 0;

    checked_run(plan, graph, leaves, wanted, 1e-9);
    for (const auto staging :
         {SweepStaging::by_call, SweepStaging::whole, SweepStaging::overlapped})
      check_close(overlapped_step(plan, graph, leaves, staging), wanted, 1e-9);
  }
  CHECK(layered >= 12);
}

}  // namespace
}  // namespace koila
