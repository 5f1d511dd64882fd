#pragma once

#include <string>
#include <vector>

#include "passes/schedule/dataflow.h"

namespace koila {

/// Where an index starts: a cut of a value that owns memory.
struct Seed {
  ValueId value{};
  Cut cut;
  std::string name;
};

/// A node's need of what another node makes.
struct Read {
  NodeIndex producer = 0;
  std::optional<ValueId> value;  // a root; none if the producer only has to have run
  /// The two can run side by side: both are whole, or the reader takes just the chunk that the
  /// producer makes. Any other read of a split producer is a barrier.
  bool local = false;
  /// Of a local read: what the reader takes beyond its own chunk, and what the producer's halo must
  /// be a multiple of. Both count grains.
  Halo halo;
  std::int64_t unit = 1;
  bool waits = false;  // local, but put off to a later sweep so that halos do not add up
};

/// How each node of a graph is split. Views and literals have no entry of their own.
struct Splitting {
  std::vector<std::optional<Split>> splits;
  std::vector<std::size_t> seeds;  // which seed reached each split node
  std::vector<std::vector<Read>> reads;
  std::vector<std::string> seed_names;
  /// Halos are counted in this many parts of one step of the index, since a step is many rows of a
  /// fine image and few of a coarse one.
  std::int64_t grain = 1;
  bool has_halos = false;

  // These are empty unless sink() has run.
  std::vector<bool> fixed;  // by value: it is made from weights, literals and positions alone
  /// By node. It runs in no region of its own, but before each reader, as a view does.
  std::vector<bool> sunk;
  std::vector<std::int64_t> sunk_bytes;  // by node: what making its sunk operands takes

  [[nodiscard]] bool is_sunk(NodeIndex n) const { return !sunk.empty() && sunk[n]; }
};

/// Follows factors from the seeds, forwards and backwards, one use at a time. Where seeds meet, the
/// earlier one wins, but inputs with one batch size are equals. Any result is correct, since each
/// edge on which the two ends disagree is a barrier: propagation only decides how few of those
/// there are.
Splitting propagate(const Dataflow& flow, const std::vector<Seed>& seeds);

/// The batch axes of the inputs.
std::vector<Seed> batch_seeds(const Graph& graph);

/// Propagates the batch axes. Where the batch is joined or sliced, as in cat([a, b]) or x[1:], it
/// starts again from the dimension that comes of that. With `picks`, it also starts again from rows
/// that an index picks.
Splitting propagate_batch(const Dataflow& flow, bool picks = false);

/// How a split node's result is sliced; none if it is partial.
std::optional<Cut> cut_of(const Dataflow& flow, const Splitting& splitting, ValueId id);

}  // namespace koila
