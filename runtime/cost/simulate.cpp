#include "runtime/cost/simulate.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <utility>

#include "runtime/cost/overlap.h"
#include "runtime/cost/pipeline_loop.h"
#include "runtime/cost/placement.h"
#include "runtime/plan/lifetimes.h"
#include "runtime/plan/ranks.h"
#include "runtime/plan/role.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

/// Far above any device, and low enough that sums of footprints cannot overflow unnoticed.
constexpr std::int64_t kMaxBytes = std::int64_t{1} << 56;

/// The budget covers inputs and outputs wherever it can, so streaming must be this much faster.
constexpr double kStreamingHandicap = 2;
/// A shorter run takes as long to copy as one of so many bytes.
constexpr double kLeastRun = 256;

/// A sweep stages its weights once unless that makes its own work so many times as slow.
constexpr double kWholeWorth = 1.1;

/// On a GPU, one such part of the budget above the floor is left for holes, if a step then takes at
/// most so many times as long.
constexpr std::int64_t kHoleParts = 8;
constexpr double kHolesWorth = 1.1;

std::int64_t checked(std::int64_t bytes) {
  if (bytes < 0 || bytes > kMaxBytes)
    fail("these sizes make a tensor negative or impossibly large");
  return bytes;
}

struct Cost {
  std::int64_t peak = 0;
  double seconds = 0;
  double copy_seconds = 0;  // that may pass while kernels run
};

/// What one call stages.
struct Staging {
  std::int64_t bytes = 0;
  double seconds = 0;
  double weight_bytes = 0;  // these two are copied, as in a Trace
  double other_bytes = 0;
};

class Simulation {
 public:
  /// How chunk sizes come about.
  enum class Mode : std::uint8_t { given, least, fastest };

  Simulation(const Setting& setting, std::size_t schedule, Streaming streaming, Mode mode,
             std::int64_t budget = 0)
      : setting_(setting),
        schedule_(setting.program.schedules.at(schedule)),
        sizes_(setting.sizes),
        cost_model_(cost_model_of(setting.machine)),
        mode_(mode),
        budget_(budget),
        held_(setting.program.buffers.size() + schedule_.temporaries.size()),
        depth_of_(held_.size()),
        visiting_(held_.size()),
        cleared_(held_.size()) {
    bind(sizes_, setting.machine);
    choice_.schedule = schedule;
    choice_.streaming = streaming;
    const auto spilled = [&](const Buffer& one) { return is_spilled(one, streaming); };
    spills_ = std::ranges::any_of(setting.program.buffers, spilled) ||
              std::ranges::any_of(schedule_.temporaries, spilled);
    choice_.chunks.resize(static_cast<std::size_t>(schedule_.sweep_count));
    choice_.staging.resize(choice_.chunks.size());
  }

  void record(const Choice& choice, const std::optional<CostModel>& rates, Trace& trace) {
    cost_model_ = rates.value_or(cost_model_);
    choice_.chunks = choice.chunks;
    if (!choice.staging.empty()) choice_.staging = choice.staging;
    trace_ = &trace;
    run();
  }

  Choice run() {
    std::int64_t live = optimizer_bytes(setting_) + reserve_bytes(setting_.machine);
    live += hold_all([](Role role) { return is_given(role); });
    const Cost cost = block(schedule_.body, lifetimes_of(setting_.program, schedule_), live, 0);
    choice_.peak_bytes = cost.peak;
    choice_.seconds = cost.seconds + cost.copy_seconds;
    if (setting_.machine.cuda)
      overlaps_.grant(mode_ == Mode::fastest ? std::optional(budget_) : std::nullopt, choice_);
    if (trace_ != nullptr) trace_->seconds = choice_.seconds;
    if (choice_.streaming > (setting_.host_inputs ? Streaming::inputs : Streaming::none)) {
      choice_.seconds *= kStreamingHandicap;
    } else if (setting_.host_inputs && choice_.streaming == Streaming::none) {
      for (std::size_t i = 0; i < setting_.program.buffers.size(); ++i) {
        if (setting_.program.buffers[i].role == Role::input)
          choice_.seconds += static_cast<double>(held_[i]) / cost_model_.spill_bytes_per_second;
      }
    }
    return choice_;
  }

 private:
  [[nodiscard]] const Buffer& buffer(BufferId id) const {
    return buffer_of(setting_.program, schedule_, id);
  }

  std::int64_t hold(BufferId id, int depth) {
    const Buffer& held = buffer(id);
    const Size elements = held.shape.size() == 1 ? held.shape[0] : product(held.shape);
    const std::int64_t bytes =
        checked(checked(elements.evaluate(sizes_)) * element_bytes(held.dtype));
    depth_of_[static_cast<std::size_t>(id)] = depth;
    if (trace_ != nullptr && is_spilled(held, choice_.streaming)) {
      outside_bytes_ += outside_[id] = bytes;
      trace_->outside_bytes = std::max(trace_->outside_bytes, outside_bytes_);
    }
    return held_[static_cast<std::size_t>(id)] = is_spilled(held, choice_.streaming)
                                                     ? 0
                                                     : charged_bytes(bytes, setting_.machine.cuda);
  }

  template <class Wanted>
  std::int64_t hold_all(const Wanted& wanted) {
    std::int64_t total = 0;
    for (std::size_t i = 0; i < setting_.program.buffers.size(); ++i) {
      if (!wanted(setting_.program.buffers[i].role)) continue;
      total = checked(total + hold(static_cast<BufferId>(i), 0));
    }
    return total;
  }

  [[nodiscard]] bool is_weight_or_gradient(BufferId id) const {
    return is_weight(buffer(id).role) || buffer(id).role == Role::gradient;
  }

  /// A gradient comes in and goes out again, unless it is still zero.
  [[nodiscard]] int copies_of(BufferId id) const {
    const bool is_zero = cleared_[static_cast<std::size_t>(id)] && !inside_.sweep;
    return buffer(id).role == Role::gradient && !is_zero ? 2 : 1;
  }

  /// True for a call that does not run, since it would only clear a spilled gradient.
  bool clears(const Step& step, const Lifetimes::Entry& entry) {
    const auto* call = spills_ ? std::get_if<Call>(&step) : nullptr;
    if (call == nullptr || inside_.sweep) return false;
    const auto id = cleared_gradient(setting_.program, schedule_, *call);
    if (!id || entry.allocate != std::vector{*id}) return false;
    return cleared_[static_cast<std::size_t>(*id)] = true;
  }

  [[nodiscard]] Staging staging_of(const Step& step) const {
    Staging staging;
    const auto* call = std::get_if<Call>(&step);
    if (!spills_ || call == nullptr) return staging;
    for (const View* view : spilled_views(setting_.program, schedule_, *call, choice_.streaming)) {
      if (visiting_[static_cast<std::size_t>(view->buffer)]) continue;
      const StridedBytes strided = strided_bytes_of(*view, buffer(view->buffer).dtype, sizes_);
      const double moved = static_cast<double>(strided.bytes) * copies_of(view->buffer);
      (is_weight_or_gradient(view->buffer) ? staging.weight_bytes : staging.other_bytes) += moved;
      staging.bytes =
          checked(staging.bytes + charged_bytes(checked(strided.bytes), setting_.machine.cuda));
      const double waste =
          std::max(1.0, kLeastRun / std::max(1.0, static_cast<double>(strided.run)));
      staging.seconds +=
          (2 * cost_model_.call_seconds) + (moved * waste / cost_model_.spill_bytes_per_second);
    }
    return staging;
  }

  Cost block(const Block& steps, const Lifetimes& lifetimes, std::int64_t live, int depth) {
    const bool overlaps = spills_ && setting_.machine.cuda && depth > 0;
    std::int64_t blocks = 0;
    if (overlaps) {
      for (const Step& step : steps)
        blocks = std::max(blocks, kCopyStreams * staging_of(step).bytes);
    }
    live = checked(live + blocks);
    blocks_ += blocks;
    Cost total{live, 0};
    for (std::size_t i = 0; i < steps.size(); ++i) {
      const Lifetimes::Entry& entry = lifetimes.steps[i];
      for (const BufferId id : entry.allocate) live = checked(live + hold(id, depth));
      Cost cost;
      if (clears(steps[i], entry)) {
        cost.peak = live;
      } else if (const auto* one = std::get_if<Call>(&steps[i])) {
        for (const View& result : one->results) live = checked(live + hold(result.buffer, depth));
        const Staging staging = staging_of(steps[i]);
        const std::int64_t block = overlaps ? 0 : staging.bytes;
        cost = {live + checked(one->scratch_bytes.evaluate(sizes_)) + block,
                seconds_of(*one, depth)};
        (overlaps ? cost.copy_seconds : cost.seconds) += staging.seconds;
        if (trace_ != nullptr) note(*one, entry, cost, blocks_ + block);
        if (trace_ != nullptr) note(staging);
        if (spills_ && depth == 0) {
          for (const View* view : views_of(*one))
            cleared_[static_cast<std::size_t>(view->buffer)] = false;
        }
      } else if (const auto* loop = std::get_if<Sweep>(&steps[i])) {
        cost = spills_ && depth == 0 ? staging_sweep(*loop, entry.body, live)
                                     : sweep(*loop, entry.body, live, depth);
      } else {
        live += hold_all([](Role role) { return role == Role::output_gradient; });
        cost.peak = live;
        overlaps_.interrupt();
      }
      if (spills_ && depth == 0) overlaps_.add_step(cost.peak);
      if (depth == 1 && pipeline_loop_) pipeline_loop_->add(steps[i], cost.peak);
      total = {std::max(total.peak, cost.peak), total.seconds + cost.seconds,
               total.copy_seconds + cost.copy_seconds};
      for (const BufferId id : entry.release) {
        live -= std::exchange(held_[static_cast<std::size_t>(id)], 0);
        if (const auto spilled = outside_.extract(id)) outside_bytes_ -= spilled.mapped();
      }
    }
    blocks_ -= blocks;
    return total;
  }

  [[nodiscard]] double seconds_of(const Call& call, int depth) const {
    double seconds = cost_model_.call_seconds;
    KernelWork work{call.op, DType::i64, static_cast<double>(call.flops.evaluate(sizes_))};
    const auto elements_of = [&](const View* view) {
      double elements = 1;
      for (std::size_t d = 0; d < view->shape.size(); ++d) {
        if (view->strides[d] != 0) elements *= static_cast<double>(view->shape[d].evaluate(sizes_));
      }
      return elements;
    };
    const std::vector<const View*> views = views_of(call);
    const std::size_t picked = picked_tensor(call.op).value_or(views.size());
    const double most = picked < views.size() ? elements_of(views[picked]) : HUGE_VAL;
    for (const View* view : views) {
      const double elements = std::min(elements_of(view), most);
      const DType dtype = buffer(view->buffer).dtype;
      const double bytes = elements * static_cast<double>(element_bytes(dtype));
      // Sums of 16-bit products are wider than their factors.
      if (is_floating(dtype) && element_bytes(dtype) <= element_bytes(work.dtype))
        work.dtype = dtype;
      work.elements = std::max(work.elements, elements);
      // What a loop reads from outside itself was last touched a whole chunk ago.
      const auto id = static_cast<std::size_t>(view->buffer);
      seconds += depth_of_[id] < depth
                     ? bytes / cost_model_.memory_bytes_per_second
                     : cost_model_.transfer_seconds(bytes, static_cast<double>(held_[id]));
    }
    return seconds + cost_model_.arithmetic_seconds(work);
  }

  /// An outermost sweep, which stages what its chunks share once if that fits.
  Cost staging_sweep(const Sweep& loop, const Lifetimes& body, std::int64_t live) {
    if (mode_ == Mode::least) return sweep(loop, body, live, 0);
    const std::vector<BufferId> shared = shared_by_chunks(setting_.program, schedule_, loop, body);
    if (shared.empty()) return sweep(loop, body, live, 0);

    SweepStaging& how = choice_.staging.at(static_cast<std::size_t>(loop.id));
    Overlaps::Visit visit{loop.id};
    Cost cost;
    if (mode_ == Mode::fastest || how == SweepStaging::by_call) cost = sweep(loop, body, live, 0);
    if (mode_ == Mode::fastest || how != SweepStaging::by_call) {
      const std::vector<std::int64_t> chunks = choice_.chunks;
      const Cost whole = staged_whole(loop, body, live, shared, visit);
      if (mode_ == Mode::fastest && whole.peak <= budget_ &&
          (cost.peak > budget_ || visit.seconds < cost.seconds * kWholeWorth)) {
        how = SweepStaging::whole;
      }
      if (how == SweepStaging::by_call) {
        choice_.chunks = chunks;
        overlaps_.interrupt();
      } else {
        cost = whole;
        overlaps_.add_visit(visit);
      }
    }
    for (const BufferId id : shared) cleared_[static_cast<std::size_t>(id)] = false;
    return cost;
  }

  Cost staged_whole(const Sweep& loop, const Lifetimes& body, std::int64_t live,
                    const std::vector<BufferId>& shared, Overlaps::Visit& visit) {
    Staging staging;
    for (const BufferId id : shared) {
      const std::int64_t bytes = checked(bytes_of(buffer(id)).evaluate(sizes_));
      const std::int64_t charged = charged_bytes(bytes, setting_.machine.cuda);
      const double seconds = static_cast<double>(bytes) / cost_model_.spill_bytes_per_second;
      visiting_[static_cast<std::size_t>(id)] = true;
      held_[static_cast<std::size_t>(id)] = charged;
      staging.bytes = checked(staging.bytes + charged);
      staging.seconds += (2 * cost_model_.call_seconds) + (seconds * copies_of(id));
      (is_weight_or_gradient(id) ? staging.weight_bytes : staging.other_bytes) +=
          static_cast<double>(bytes) * copies_of(id);
      if (!is_weight_or_gradient(id)) continue;
      Overlaps::Copy& copy = is_weight(buffer(id).role) ? visit.weights : visit.gradients;
      copy = {copy.bytes + charged, copy.seconds + seconds};
    }
    if (trace_ != nullptr) note(staging);

    // A GPU's chunks leave room, where they can, for neighbours as large as this sweep.
    const std::int64_t margin = mode_ == Mode::fastest && setting_.machine.cuda ? staging.bytes : 0;
    budget_ -= margin;
    Cost cost = sweep(loop, body, live + staging.bytes, 0);
    const bool fits = cost.peak <= budget_;
    budget_ += margin;
    if (!fits && margin > 0) cost = sweep(loop, body, live + staging.bytes, 0);
    for (const BufferId id : shared) {
      visiting_[static_cast<std::size_t>(id)] = false;
      held_[static_cast<std::size_t>(id)] = 0;
    }
    visit.seconds = cost.seconds;
    cost.seconds += staging.seconds;
    return cost;
  }

  Cost sweep(const Sweep& loop, const Lifetimes& body, std::int64_t live, int depth) {
    const std::int64_t extent = checked(loop.extent.evaluate(sizes_));
    std::int64_t& chosen = choice_.chunks.at(static_cast<std::size_t>(loop.id));
    if (extent == 0) {
      chosen = 1;
      return {live, 0};
    }
    const bool is_pipelined = depth == 0 && loop.kind == Sweep::Kind::pipelined;
    const auto attempt = [&](std::int64_t chunk) {
      const std::int64_t length = chunk_length(extent, chunk, 0);
      const double times = static_cast<double>(extent) / static_cast<double>(length);
      chosen = length;
      sizes_.set(start_symbol(depth), 0);
      sizes_.set(length_symbol(depth), length);
      const auto outer = std::exchange(inside_, {loop.id, inside_.times * times});
      const Cost cost = is_pipelined ? pipeline_loop(loop, body, live, chunk_count(extent, chunk))
                                     : block(loop.body, body, live, depth + 1);
      inside_ = outer;
      // Copies and kernels run side by side, but for one chunk's.
      const auto [shorter, longer] = std::minmax(cost.seconds, cost.copy_seconds);
      return Cost{cost.peak, (longer * times) + shorter};
    };

    const auto limit = depth == 0 ? setting_.plan.max_chunk : std::nullopt;
    const std::int64_t longest = std::clamp<std::int64_t>(limit.value_or(extent), 1, extent);
    if (mode_ == Mode::given) return attempt(chosen);
    if (depth == 0 && setting_.plan.pinned_chunk) return attempt(longest);
    if (const auto agreed = is_pipelined ? sizes_.find(micro_batch_symbol()) : std::nullopt)
      return attempt(std::min(*agreed, longest));
    return attempt(mode_ == Mode::least ? 1 : fastest(attempt, longest));
  }

  /// One chunk of a pipeline loop, beside the others that are under way. Sweeps inside it choose
  /// their chunks before those are known, so they may have to choose again in less, and then the
  /// least.
  Cost pipeline_loop(const Sweep& loop, const Lifetimes& body, std::int64_t live,
                     std::int64_t chunks) {
    const std::int64_t budget = budget_;
    Cost cost;
    for (int tries = 0; tries < 3; ++tries) {
      pipeline_loop_.emplace(live);
      const Cost alone = block(loop.body, body, live, 1);
      cost = {pipeline_loop_->peak(chunks), alone.seconds * pipeline_loop_->stretch(chunks)};
      if (mode_ != Mode::fastest || cost.peak <= budget) break;
      budget_ = tries == 0 ? budget - (cost.peak - alone.peak) : 0;
    }
    budget_ = budget;
    pipeline_loop_.reset();
    return cost;
  }

  /// Tries lengths half as long again each time, and closes in on the longest that fits.
  template <class Attempt>
  [[nodiscard]] std::int64_t fastest(const Attempt& attempt, std::int64_t longest) const {
    std::int64_t best = 1;
    double least = std::numeric_limits<double>::infinity();
    std::int64_t fits = 0;
    std::int64_t fails = longest + 1;
    while (fits + 1 < fails) {
      const std::int64_t chunk =
          fails > longest ? std::min(fits + (fits / 2) + 1, longest) : (fits + fails) / 2;
      const Cost cost = attempt(chunk);
      (cost.peak <= budget_ ? fits : fails) = chunk;
      if (cost.peak <= budget_ && cost.seconds < least) {
        least = cost.seconds;
        best = chunk;
      }
      if (fails <= longest && fails - fits <= fits / 16) break;
    }
    return best;
  }

  void note(const Staging& staging) {
    trace_->moved_weight_bytes += staging.weight_bytes * inside_.times;
    trace_->moved_other_bytes += staging.other_bytes * inside_.times;
  }

  void note(const Call& call, const Lifetimes::Entry& entry, const Cost& cost,
            std::int64_t staging_bytes) {
    TraceEvent event{&call,
                     inside_.sweep,
                     call.scratch_bytes.evaluate(sizes_),
                     call.scratch_bytes,
                     cost.peak,
                     cost.seconds * inside_.times};
    trace_->flops += static_cast<double>(call.flops.evaluate(sizes_)) * inside_.times;
    event.scratch_bytes = event.own_bytes;
    event.staging_bytes = staging_bytes;
    std::vector<BufferId> own = entry.allocate;
    for (const View& result : call.results) own.push_back(result.buffer);
    for (const BufferId id : own) {
      event.own_bytes += held_[static_cast<std::size_t>(id)];
      event.own_formula = event.own_formula + bytes_of(buffer(id));
    }
    if (trace_->events.size() == trace_->peak) {
      for (std::size_t i = 0; i < held_.size(); ++i) {
        if (held_[i] > 0) trace_->at_peak.push_back({&buffer(static_cast<BufferId>(i)), held_[i]});
      }
    }
    trace_->events.push_back(std::move(event));
  }

  struct Inside {
    std::optional<int> sweep;
    double times = 1;
  };

  const Setting& setting_;
  const Schedule& schedule_;
  Bindings sizes_;
  CostModel cost_model_;
  Mode mode_;
  std::int64_t budget_;
  std::vector<std::int64_t> held_;  // by buffer
  std::vector<int> depth_of_;
  std::vector<bool> visiting_;  // spilled, and staged whole for the current sweep
  std::vector<bool> cleared_;   // a spilled gradient that is still zero
  Overlaps overlaps_;
  std::map<BufferId, std::int64_t> outside_;  // the spilled buffers that exist, for a trace
  std::int64_t outside_bytes_ = 0;
  bool spills_ = false;
  std::int64_t blocks_ = 0;  // the blocks of the sweeps around the current call
  Choice choice_;
  Inside inside_;
  std::optional<PipelineLoopCost> pipeline_loop_;
  Trace* trace_ = nullptr;
};

/// From the least to the most.
std::vector<Streaming> ways_to_stream(const Setting& setting) {
  if (setting.streaming) return {*setting.streaming};
  std::vector<Streaming> ways{Streaming::none};
  for (const auto& [role, streaming] : {std::pair(Role::input, Streaming::inputs),
                                        std::pair(Role::output, Streaming::inputs_and_outputs)}) {
    const auto can = [&](const Buffer& buffer) { return buffer.spilled && buffer.role == role; };
    if (std::ranges::any_of(setting.program.buffers, can)) ways.push_back(streaming);
  }
  return ways;
}

/// A GPU's allocator that has no room for its holes waits for the device, and gives them back.
Choice with_room_for_holes(const Setting& setting, std::int64_t budget, const Choice& fastest) {
  if (fastest.peak_bytes <= budget - (budget / kHoleParts)) return fastest;
  const std::int64_t holes = (budget - leanest(setting).peak_bytes) / kHoleParts;
  const auto roomy = fastest_fit(setting, budget - holes);
  return roomy && roomy->seconds <= fastest.seconds * kHolesWorth ? *roomy : fastest;
}

}  // namespace

Bindings hints_of(const Plan& plan) {
  Bindings hints;
  for (const auto& [name, value] : plan.hints) hints.set(Symbol(name), value);
  return hints;
}

std::optional<Choice> fit(const Setting& setting, std::size_t schedule, std::int64_t budget) {
  std::optional<Choice> best;
  for (const Streaming streaming : ways_to_stream(setting)) {
    const bool hides_a_copy = setting.host_inputs && streaming == Streaming::inputs;
    if (best && !hides_a_copy &&
        spared_bytes(setting, streaming) - spared_bytes(setting, best->streaming) < budget / 8) {
      continue;
    }
    Choice choice =
        Simulation(setting, schedule, streaming, Simulation::Mode::fastest, budget).run();
    if (choice.peak_bytes <= budget && (!best || choice.seconds < best->seconds))
      best = std::move(choice);
  }
  return best;
}

std::optional<Choice> fastest_fit(const Setting& setting, std::int64_t budget) {
  std::optional<Choice> best;
  for (std::size_t i = 0; i < setting.program.schedules.size(); ++i) {
    auto choice = fit(setting, i, budget);
    if (choice && (!best || choice->seconds < best->seconds)) best = std::move(choice);
  }
  return best;
}

Choice choose(const Setting& setting, std::int64_t budget) {
  if (const auto best = fastest_fit(setting, budget))
    return setting.machine.cuda ? with_room_for_holes(setting, budget, *best) : *best;
  const Choice floor = leanest(setting);
  const std::string flag = budget_flag_for(floor.peak_bytes);
  throw BudgetError(
      concat(format_bytes(budget), " is too little for ", setting.plan.model,
             ": the least that works is ", format_bytes(floor.peak_bytes), " (", floor.peak_bytes,
             " bytes).\n", describe_peak(setting, floor), "Try --budget ", flag, "."),
      floor.peak_bytes);
}

Choice leanest(const Setting& setting) {
  std::optional<Choice> best;
  for (std::size_t i = 0; i < setting.program.schedules.size(); ++i) {
    for (const Streaming streaming : ways_to_stream(setting)) {
      Choice choice = Simulation(setting, i, streaming, Simulation::Mode::least).run();
      if (!best || choice.peak_bytes < best->peak_bytes) best = std::move(choice);
    }
  }
  if (!best) fail("the plan has no schedule");
  return *best;
}

std::int64_t optimizer_bytes(const Setting& setting) {
  const Optimizer optimizer = setting.plan.optimizer;
  if (optimizer == Optimizer::none || optimizer == Optimizer::sgd) return 0;
  std::map<std::string_view, const Buffer*> parameters;
  for (const Buffer& buffer : setting.plan.main.buffers) {
    if (buffer.role == Role::parameter) parameters[buffer.name] = &buffer;
  }
  std::int64_t total = 0;
  for (const Buffer& buffer : setting.plan.main.buffers) {
    const auto trained = parameters.find(buffer.name);
    if (buffer.role != Role::gradient || buffer.spilled || trained == parameters.end()) continue;
    const std::int64_t bytes = checked(bytes_of(*trained->second).evaluate(setting.sizes));
    total = checked(total + charged_bytes(bytes, setting.machine.cuda));
  }
  return total * (optimizer == Optimizer::adam ? 2 : 1);
}

std::int64_t chunk_count(std::int64_t extent, std::int64_t chunk) {
  return extent == 0 ? 0 : ((extent - 1) / chunk) + 1;
}

std::int64_t chunk_length(std::int64_t extent, std::int64_t chunk, std::int64_t i) {
  const std::int64_t count = chunk_count(extent, chunk);
  return count == 0 ? 0 : (extent / count) + (i < extent % count ? 1 : 0);
}

Trace trace(const Setting& setting, const Choice& choice, const std::optional<CostModel>& rates) {
  // The first run finds the peak, and the second notes what is held there.
  Trace result;
  for (int run = 0; run < 2; ++run) {
    const auto peak = std::ranges::max_element(result.events, {}, &TraceEvent::live_bytes);
    result = {.peak = static_cast<std::size_t>(peak - result.events.begin())};
    Simulation(setting, choice.schedule, choice.streaming, Simulation::Mode::given)
        .record(choice, rates, result);
  }
  std::ranges::stable_sort(result.at_peak, std::greater<>(), &Holding::bytes);
  return result;
}

}  // namespace koila
