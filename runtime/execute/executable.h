#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "koila/types.h"
#include "runtime/execute/bound_call.h"
#include "runtime/execute/spill_manager.h"
#include "runtime/memory/pool.h"
#include "runtime/plan/lifetimes.h"

namespace koila {

struct Profile;

/// For spilled weights and gradients that exist only while they are used, as sharded ones do. It is
/// called between outermost steps, with the weights that the next one names and the gradients that
/// are final. The run then lets go of those.
using Exchange =
    std::function<void(const std::vector<std::string>& needed, const NamedTensors& finished)>;

/// What an executable runs on, and what it counts as it goes.
struct RunState {
  Frame& frame;
  SpillManager& spill_manager;
  const std::vector<std::int64_t>& chunks;  // by Sweep::id
  Pool& pool;
  Ledger& ledger;
  Profile* profile = nullptr;
  std::function<void()> poll;
  std::span<const SweepStaging> staging;  // by Sweep::id
  Exchange exchange;
  std::int64_t iterations = 0;
};

/// A schedule with its calls resolved and its lifetimes worked out. Any thread may run it.
class Executable {
 public:
  Executable(const Program& program, const Schedule& schedule, c10::Device device);

  [[nodiscard]] bool pauses() const { return pause_.has_value(); }
  /// Whether the backward entry names a buffer that is not a temporary.
  [[nodiscard]] bool backward_uses(BufferId id) const;

  /// Up to the Pause, or all of a schedule that has none.
  void run_forward(RunState& run) const;
  /// The rest. The frame holds the output gradients.
  void run_backward(RunState& run) const;

 private:
  struct Item {
    const Step* step = nullptr;
    std::optional<BoundCall> call;
    std::vector<Access> accesses;  // of the call
    std::vector<Item> body;        // of a sweep
    std::optional<BufferId> clears;
    std::vector<SharedBuffer> shared;       // by an outermost sweep's chunks
    std::vector<SharedBuffer> next_shared;  // of the next sweep that has any
    std::vector<BufferId> allocate;
    std::vector<BufferId> release;
  };

  static std::vector<Item> resolve(const Program& program, const Schedule& schedule,
                                   const Block& block, const Lifetimes& lifetimes,
                                   c10::Device device);
  static void add_spilled(std::span<const Item> items, std::set<BufferId>& named);
  void run_exchanging(RunState& run) const;
  static bool writes(std::span<const Item> items, BufferId id);
  void mark_uses(std::span<const Item> items);
  static void run_block(std::span<const Item> items, RunState& run, int depth);
  static void run_item(const Item& item, RunState& run, int depth);
  static void run_sweep(const Item& item, const Sweep& sweep, RunState& run, int depth);
  static void run_pipeline_loop(const Item& item, const Sweep& sweep, RunState& run);

  std::vector<Item> items_;
  std::optional<std::size_t> pause_;
  std::vector<bool> backward_uses_;
};

}  // namespace koila
