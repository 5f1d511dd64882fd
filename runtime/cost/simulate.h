#pragma once

// The dry run of a schedule. The compiler's refusals, the runtime's chunk sizes and every report
// come from here.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/cost/cost_model.h"
#include "runtime/plan/plan.h"
#include "runtime/plan/spill.h"

namespace koila {

/// A schedule with a chunk size for each sweep.
struct Choice {
  std::size_t schedule = 0;
  std::vector<std::int64_t> chunks;  // the longest chunk, by Sweep::id
  /// Weights, inputs, optimiser state, results, temporaries, scratch and the machine's reserve.
  std::int64_t peak_bytes = 0;
  double seconds = 0;  // at the fixed rates, for comparisons; a Trace predicts
  Streaming streaming = Streaming::none;
  std::vector<SweepStaging> staging;  // by Sweep::id
};

/// What a run depends on. `sizes` binds the program's own symbols.
struct Setting {
  const Plan& plan;
  const Program& program;
  Bindings sizes;
  Machine machine;
  std::optional<Streaming>
      streaming;             // by default, whatever the program allows and the budget needs
  bool host_inputs = false;  // beside a GPU, so that to hold them whole takes a copy too
};

/// The sizes that the plan was tuned for.
Bindings hints_of(const Plan& plan);

/// The fastest chunks that keep one schedule inside the budget, if any do.
std::optional<Choice> fit(const Setting& setting, std::size_t schedule, std::int64_t budget);

/// The fastest fit among the schedules, if any has one.
std::optional<Choice> fastest_fit(const Setting& setting, std::int64_t budget);

/// That fit, or on a GPU one nearly as fast that leaves room for holes in the heap. Throws
/// BudgetError, which says what takes the memory.
Choice choose(const Setting& setting, std::int64_t budget);

/// The choice that takes the least memory. Its peak is the floor.
Choice leanest(const Setting& setting);

/// The optimiser's state, which is part of every peak.
std::int64_t optimizer_bytes(const Setting& setting);

/// The length of the i-th chunk. Chunks are balanced: 100 at 48 is 34, 33, 33.
std::int64_t chunk_count(std::int64_t extent, std::int64_t chunk);
std::int64_t chunk_length(std::int64_t extent, std::int64_t chunk, std::int64_t i);

/// One call, in the first chunk of the sweeps around it.
struct TraceEvent {
  const Call* call = nullptr;
  std::optional<int> sweep;     // the innermost one
  std::int64_t own_bytes = 0;   // the buffers that it is the first to use, and its scratch
  Size own_formula;             // the same, before rounding
  std::int64_t live_bytes = 0;  // all that the budget covers while it runs
  double seconds = 0;           // over all chunks
  std::int64_t scratch_bytes = 0;
  std::int64_t staging_bytes = 0;  // the blocks in which calls see spilled buffers
};

struct Holding {
  const Buffer* buffer = nullptr;
  std::int64_t bytes = 0;
};

struct Trace {
  std::vector<TraceEvent> events;
  std::size_t peak = 0;          // an index into events
  std::vector<Holding> at_peak;  // the largest first
  double flops = 0;
  /// What a step copies into the budget and out of it.
  double moved_weight_bytes = 0;  // with their gradients
  double moved_other_bytes = 0;
  std::int64_t outside_bytes = 0;  // the most that is spilled at once
  double seconds = 0;              // of the step
};

/// Its times are at `rates`, such as known_rates(), or else at the fixed ones.
Trace trace(const Setting& setting, const Choice& choice,
            const std::optional<CostModel>& rates = {});

/// The lines of a refusal that say what takes the memory at a choice's peak.
std::string describe_peak(const Setting& setting, const Choice& choice);

}  // namespace koila
