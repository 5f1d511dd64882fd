#include "passes/schedule/program.h"

#include <algorithm>
#include <ranges>
#include <tuple>

#include "passes/lower/lower.h"
#include "passes/schedule/propagate.h"
#include "passes/schedule/schedule.h"
#include "passes/schedule/sink.h"
#include "runtime/cost/placement.h"
#include "runtime/cost/simulate.h"
#include "runtime/plan/ranks.h"
#include "runtime/plan/role.h"

namespace koila {
namespace {

/// A schedule within this factor of the fastest is not worth improving.
constexpr double kGoodEnough = 1.02;
/// The floor's search ignores what takes less than one part in this many of the fixed memory.
constexpr std::int64_t kFloorPrecision = 32;
/// A schedule this much slower than one with no limit recomputes enough to try shorter inner
/// chunks.
constexpr double kWorthShorterChunks = 1.15;
constexpr int kCorrections = 3;
constexpr std::int64_t kLargeBatch = 4096;
/// The shares of the room that one layer's weights and gradients may take, and that its body is
/// planned in.
constexpr double kLayerShare = 0.85;
constexpr std::int64_t kLayerBodyParts = 8;

struct Candidate {
  Schedule schedule;
  std::int64_t least_bytes = 0;
  std::optional<double> seconds;  // inside the budget that it was made for
};

/// What a step is given, with the optimiser's state and the reserve, and what it returns. All
/// that is spilled comes off the first, since the search counts outputs whole.
std::pair<std::int64_t, std::int64_t> fixed_bytes(
    const Setting& setting, Streaming streaming = Streaming::inputs_and_outputs) {
  std::int64_t given =
      optimizer_bytes(setting) + reserve_bytes(setting.machine) - spared_bytes(setting, streaming);
  std::int64_t results = 0;
  for (const Buffer& buffer : setting.program.buffers) {
    const std::int64_t bytes =
        charged_bytes(bytes_of(buffer).evaluate(setting.sizes), setting.machine.cuda);
    if (is_given(buffer.role) || (buffer.role == Role::gradient && buffer.spilled)) {
      given += bytes;
    } else if (is_result(buffer.role)) {
      results += bytes;
    }
  }
  return {given, results};
}

class Search {
 public:
  Search(const Graph& graph, const Plan& settings, const Machine& machine, bool is_eval,
         bool is_recorded)
      : graph_(graph),
        plan_(settings),
        program_(is_eval ? plan_.eval.emplace() : plan_.main),
        setting_{plan_, program_, hints_of(plan_), machine},
        base_{.cost_model = cost_model_of(machine),
              .chunk = plan_.pinned_chunk ? plan_.max_chunk.value_or(1) : 1,
              .spill = !plan_.spill.empty()},
        is_recorded_(is_recorded),
        is_placed_(is_recorded || is_eval),
        sinkable_(sinkable_bytes(graph)) {
    plan_.main.schedules.clear();
    program_ = {interface_of(graph), graph.guards};
    copy_placement(settings.main, program_);
    take_placement(Streaming::inputs_and_outputs);
  }

  Program run() {
    const std::int64_t budget = plan_.budget_bytes;
    const Scheduled everything = schedule(graph_, base_);
    // A rank's share may be empty, and then its sweeps are what skips the work.
    single_ = everything.longest_extent == 1 && !plan_.max_chunk && shares_of(plan_).empty();
    Candidate fastest = evaluate(everything, budget);
    std::optional<Candidate> floor = find_floor(fastest.least_bytes);
    const Candidate& leanest_yet = floor ? *floor : fastest;
    std::optional<Candidate> scaling = find_scaling(leanest_yet);
    const std::int64_t least =
        std::min(leanest_yet.least_bytes, scaling ? scaling->least_bytes : INT64_MAX);

    if (budget >= least)
      settle_placement(fastest, {floor ? &*floor : nullptr, scaling ? &*scaling : nullptr});
    program_.schedules = {fastest.schedule};
    const double ideal = fit(setting_, 0, INT64_MAX).value_or(Choice{}).seconds;

    const std::int64_t extent = everything.longest_extent;
    std::optional<Candidate> tuned;
    std::optional<Candidate> leaner;
    if (budget >= least && fastest.seconds.value_or(ideal * 2) > ideal * kGoodEnough) {
      // Without layers, a chunk brings in every weight. That can pay only if they are small.
      std::optional<double> to_beat = fastest.seconds;
      if (base_.spill) tuned = tune(in_layers(budget), budget, to_beat, ideal, extent);
      if (!tuned || spilled_ < budget - given_) {
        if (auto plain = tune(base_, budget, to_beat, ideal, extent)) tuned = std::move(plain);
      }
    }
    // Kept values grow with the batch, and the floor is slow: a larger batch needs a step between.
    const std::int64_t above = tuned ? tuned->least_bytes : fastest.least_bytes;
    const bool stays_roomy = is_recorded_ && graph_.hints.empty() && above < budget / 4;
    if (budget >= least && above - least > least / 4 && !stays_roomy) {
      const std::int64_t less = least + ((above - least) / 2);
      leaner = attempt(spilled_ > 0 ? in_layers(less) : base_, less).candidate;
    }

    program_.schedules = {std::move(fastest.schedule)};
    for (auto* candidate : {&tuned, &leaner, &floor, &scaling}) {
      // One that happens to go below the floor would make the floor depend on the budget.
      if (*candidate && (*candidate)->least_bytes >= least)
        program_.schedules.push_back(std::move((*candidate)->schedule));
    }
    if (budget < least) choose(setting_, budget);  // it explains the refusal
    return std::move(program_);
  }

 private:
  struct Attempt {
    std::optional<Candidate> candidate;
    bool keeps_all = false;
    std::int64_t largest_body = 0;
  };

  Candidate evaluate(const Scheduled& scheduled, std::int64_t budget) {
    program_.schedules.clear();
    program_.schedules.push_back(lower(scheduled.graph));
    const auto choice = fit(setting_, 0, budget);
    return {program_.schedules[0], leanest(setting_).peak_bytes,
            choice ? std::optional(choice->seconds) : std::nullopt};
  }

  void take_placement(Streaming streaming) {
    std::tie(given_, results_) = fixed_bytes(setting_, streaming);
    streaming_ = streaming;
    staged_ = largest_spilled_weight(setting_);
    spilled_ = spared_bytes(setting_, Streaming::none) + staged_;
    base_.spilled_leaves.clear();
    for (const Buffer& buffer : program_.buffers | std::views::take(graph_.leaves.size()))
      base_.spilled_leaves.push_back(is_spilled(buffer, Streaming::none));
  }

  /// What is not the search's to spend. Layers count their own weights.
  [[nodiscard]] std::int64_t given_to(const Strategy& strategy) const {
    return strategy.layer_limit ? given_ - staged_ : given_;
  }

  /// The peak of the program's one schedule, if each layer stages its weights once for chunks of
  /// the length that it was planned for.
  [[nodiscard]] std::int64_t peak_in_layers(const Strategy& strategy) const {
    const Schedule& schedule = program_.schedules.front();
    const auto sweeps = static_cast<std::size_t>(schedule.sweep_count);
    Choice choice{.chunks = std::vector(sweeps, strategy.inner_chunk),
                  .streaming = streaming_,
                  .staging = std::vector(sweeps, SweepStaging::whole)};
    for (const Step& step : schedule.body) {
      if (const auto* sweep = std::get_if<Sweep>(&step);
          sweep != nullptr && !strategy.one_chunk && !has_no_batch_)
        choice.chunks.at(static_cast<std::size_t>(sweep->id)) = strategy.chunk;
    }
    const Trace traced = trace(setting_, choice);
    return traced.events.empty() ? 0 : traced.events[traced.peak].live_bytes;
  }

  [[nodiscard]] std::int64_t layer_limit_in(std::int64_t room) const {
    return static_cast<std::int64_t>(kLayerShare *
                                     std::max(0.0, static_cast<double>(room - results_)));
  }

  [[nodiscard]] Strategy in_layers(std::int64_t budget) const {
    const std::int64_t room = budget - given_ + staged_;
    Strategy strategy = base_;
    strategy.layer_limit = layer_limit_in(room);
    strategy.body_limit = std::max<std::int64_t>(room - results_, 0) / kLayerBodyParts;
    strategy.one_chunk = single_ || has_no_batch_;
    return strategy;
  }

  /// The floors are found with all that can be spilled. The rest is tuned for what has to be.
  void settle_placement(Candidate& fastest, const std::vector<const Candidate*>& floors) {
    if (std::ranges::none_of(program_.buffers, &Buffer::spilled)) return;
    const std::int64_t budget = plan_.budget_bytes;
    program_.schedules = {fastest.schedule};
    for (const Candidate* floor : floors) {
      if (floor != nullptr) program_.schedules.push_back(floor->schedule);
    }
    if (!is_placed_) place_weights(plan_, setting_.machine, budget);
    take_placement(choose(setting_, budget).streaming);
    const auto choice = fit(setting_, 0, budget);
    fastest.seconds = choice ? std::optional(choice->seconds) : std::nullopt;
  }

  /// Planning bodies in turn usually goes lowest, but it counts on bodies that can shrink. Spilling
  /// stages copies of what a call names, so the floor is sometimes lower without it.
  [[nodiscard]] std::vector<Strategy> floor_strategies() const {
    const std::int64_t negligible = (given_ + results_) / kFloorPrecision;
    Strategy recompute = base_;
    recompute.room = results_ + negligible;
    recompute.spill = false;
    recompute.sink = sinkable_ > negligible;
    Strategy plan_bodies = recompute;
    plan_bodies.body_limit = negligible;
    Strategy no_sweep = recompute;
    no_sweep.one_chunk = true;

    std::vector<Strategy> all{plan_bodies, recompute};
    if (single_) all.push_back(no_sweep);
    for (std::size_t i = 0, count = all.size(); base_.spill && i < count; ++i)
      all.emplace_back(Strategy(all[i])).spill = true;
    if (base_.spill) {
      Strategy& layered = all.emplace_back(plan_bodies);
      layered.spill = true;
      layered.one_chunk = single_;
      layered.room += staged_;
      layered.layer_limit = staged_;
    }
    return all;
  }

  std::optional<Candidate> find_floor(std::int64_t to_beat) {
    std::optional<Candidate> best;
    for (const Strategy& strategy : floor_strategies()) {
      const Scheduled scheduled = schedule(graph_, strategy);
      if (scheduled.keeps_all || given_to(strategy) + scheduled.peak >= to_beat) continue;
      Candidate floor = evaluate(scheduled, 0);
      if (floor.least_bytes >= to_beat) continue;
      to_beat = floor.least_bytes;
      best = std::move(floor);
    }
    return best;
  }

  /// What is negligible at the hints can dominate a larger batch, as a matrix of all pairs does.
  /// This looks for the floor of such a batch, and keeps it if it is much lower there.
  std::optional<Candidate> find_scaling(const Candidate& floor) {
    Graph large = graph_;
    for (const Seed& seed : batch_seeds(graph_)) {
      const auto symbol = seed.cut.part.extent.symbol();
      if (symbol)
        large.hints[symbol->name()] = std::max(graph_.hints.at(symbol->name()), kLargeBatch);
    }
    if (large.hints == graph_.hints) return std::nullopt;
    const Setting at_large{plan_, program_, hints_of(large), setting_.machine};
    const auto [given, results] = fixed_bytes(at_large);
    program_.schedules = {floor.schedule};
    const std::int64_t before = leanest(at_large).peak_bytes;
    if (before < 2 * (given + results)) return std::nullopt;

    Strategy strategy = base_;
    strategy.room = results + ((given + results) / kFloorPrecision);
    const Scheduled scheduled = schedule(large, strategy);
    if (2 * (given + scheduled.peak) > before) return std::nullopt;
    return evaluate(scheduled, 0);
  }

  /// The search's estimate leaves out scratch and copies, so a near miss is tried again with less.
  Attempt attempt(Strategy strategy, std::int64_t budget) {
    strategy.room = budget - given_to(strategy);
    strategy.sink = sinkable_ > (strategy.room - results_) / 3;
    Attempt result;
    for (int i = 0; i < kCorrections && strategy.room > 0; ++i) {
      const Scheduled scheduled = schedule(graph_, strategy);
      result.keeps_all = scheduled.keeps_all;
      result.largest_body = scheduled.largest_body;
      if (scheduled.peak - strategy.room > strategy.room / 8) break;
      Candidate candidate = evaluate(scheduled, budget);
      // A layer that leaves no room for scratch still fits, by staging for each call.
      const std::int64_t excess =
          (strategy.layer_limit || (spilled_ > 0 && has_no_batch_) ? peak_in_layers(strategy)
                                                                   : candidate.least_bytes) -
          budget;
      if (const auto seconds = candidate.seconds) {
        if (!result.candidate ||
            result.candidate->seconds.value_or(0) * kWorthShorterChunks > *seconds)
          result.candidate = std::move(candidate);
        if (excess <= 0) break;
      }
      if (scheduled.peak > strategy.room) break;
      strategy.room = scheduled.peak - excess - ((strategy.room - results_) / 64);
      if (auto& limit = strategy.layer_limit)
        limit = std::min(*limit, layer_limit_in(strategy.room));
    }
    return result;
  }

  /// Longer chunks are more efficient and leave less room for kept values. This tries a ladder of
  /// them, with bodies left as they are and with bodies planned in turn, while that pays.
  std::optional<Candidate> tune(const Strategy& base, std::int64_t budget,
                                std::optional<double>& to_beat, double ideal, std::int64_t extent) {
    std::optional<Candidate> best;
    const auto consider = [&](Attempt& tried) {
      const auto seconds = tried.candidate ? tried.candidate->seconds : std::nullopt;
      if (!tried.candidate || !seconds || (to_beat && *seconds * kGoodEnough > *to_beat))
        return false;
      to_beat = seconds;
      best = std::move(tried.candidate);
      return true;
    };
    // A shorter inner chunk leaves room for values that would be recomputed.
    const auto try_inner_chunks = [&](Strategy strategy) {
      bool improved = false;
      for (strategy.inner_chunk = 256; strategy.inner_chunk > 0;) {
        Attempt tried = attempt(strategy, budget);
        const bool fits = tried.candidate.has_value();
        if (fits && !consider(tried)) break;
        improved = improved || fits;
        if (fits && *to_beat <= ideal * kWorthShorterChunks) break;
        strategy.inner_chunk /= fits ? 2 : 16;
      }
      return improved;
    };
    const std::int64_t longest =
        std::max(std::min(extent, plan_.max_chunk.value_or(extent)), base_.chunk);
    if (base.layer_limit) {
      // Kept values take all that a chunk is not promised, so a longer one can pay after a shorter
      // one has not.
      const std::int64_t most = base.one_chunk ? base.chunk : std::min(longest, kLargeBatch);
      for (Strategy strategy = base; strategy.chunk <= std::max(most, base.chunk);
           strategy.chunk *= 4) {
        if (!try_inner_chunks(strategy) && !best) break;
      }
      return best;
    }
    const std::int64_t body_limit = (budget - given_ - results_) / 3;
    for (Strategy strategy = base_; strategy.chunk <= longest; strategy.chunk *= 4) {
      Attempt plain = attempt(strategy, budget);
      bool promising = consider(plain) || plain.keeps_all;
      Strategy nested = strategy;
      nested.body_limit = std::max<std::int64_t>(body_limit, 0);
      if (!plain.keeps_all && plain.largest_body > body_limit)
        promising = try_inner_chunks(nested) || promising;
      if (!promising) break;
    }
    Strategy single = base_;
    single.one_chunk = true;
    if (single_) try_inner_chunks(single);
    return best;
  }

  const Graph& graph_;
  Plan plan_;
  Program& program_;
  Setting setting_;
  Strategy base_;
  bool is_recorded_;
  bool is_placed_;
  bool has_no_batch_ = batch_seeds(graph_).empty();
  Streaming streaming_ = Streaming::none;
  std::int64_t sinkable_;
  std::int64_t spilled_ = 0;  // of weights and gradients
  std::int64_t staged_ = 0;   // the largest of them, which is part of given_
  std::int64_t given_ = 0;    // weights, inputs, the optimiser's state and the reserve
  std::int64_t results_ = 0;
  /// The batch is one sample. A sweep over it would hold all its accumulators from the start, and
  /// without one, activations have their room until the backward pass reaches them.
  bool single_ = false;
};

}  // namespace

Program plan_program(const Graph& graph, const Plan& plan, const Machine& machine, bool is_eval,
                     bool is_recorded) {
  return Search(graph, plan, machine, is_eval, is_recorded).run();
}

Program unchunked_program(const Graph& graph, const Machine& machine) {
  const Scheduled whole =
      schedule(graph, {.cost_model = cost_model_of(machine), .split_batch = false});
  return {interface_of(graph), graph.guards, {lower(whole.graph)}};
}

}  // namespace koila
