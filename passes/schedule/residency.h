#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "passes/schedule/interchange.h"
#include "passes/schedule/range_max.h"
#include "passes/schedule/regions.h"
#include "runtime/cost/cost_model.h"

namespace koila {

/// In the place of a region: the node's results are spilled wherever they are kept.
constexpr std::size_t kSpill = SIZE_MAX;

/// A node in a region.
struct Run {
  NodeIndex node = 0;
  std::size_t region = 0;
  auto operator<=>(const Run&) const = default;
};

/// Which regions run each node, and the memory and time that follow. A reader takes a value from
/// the latest run before it, which must then keep it. So adding a run turns keeping into
/// recomputing, and the new run keeps the value again for the readers after it.
///
/// The figures are quick estimates at the hints, made before fusion and without scratch. They order
/// the search, and the plan's simulation judges what it finds.
class Residency {
 public:
  struct Assumptions {
    CostModel cost_model;
    std::int64_t chunk = 1;
    /// A sweep's body is taken to need no more, since it can be planned in turn.
    std::int64_t body_limit = INT64_MAX;
    bool spill = false;
    std::vector<bool> spilled_leaves;  // as in a Strategy
    /// Of a graph in layers. Each region then stages whole what its chunks share.
    WeightNeeds needs;
  };

  /// A value, held from the region that makes it to the last one that reads it.
  struct Span {
    std::size_t first = 0;
    std::size_t last = 0;
    bool operator==(const Span&) const = default;
  };

  Residency(const Dataflow& flow, const Splitting& splitting, std::vector<Region> regions,
            const Assumptions& assumptions);

  [[nodiscard]] const Dataflow& flow() const { return *flow_; }
  [[nodiscard]] const Splitting& splitting() const { return *splitting_; }
  [[nodiscard]] const std::vector<Region>& regions() const { return regions_; }
  /// The values that nodes make and that own memory.
  [[nodiscard]] const std::vector<ValueId>& values() const { return values_; }
  [[nodiscard]] const std::vector<std::size_t>& runs(NodeIndex n) const { return runs_[n]; }
  /// One for each run of the value's producer.
  [[nodiscard]] const std::vector<Span>& spans(ValueId id) const { return spans_[index(id)]; }
  /// The values that are kept during a region.
  [[nodiscard]] std::vector<ValueId> held_at(std::size_t region) const;
  /// The span that a read in this region is served from.
  [[nodiscard]] Span source(ValueId id, std::size_t region, bool local) const;
  /// The first region from `region` on that reads the value, and whether all its reads are local.
  [[nodiscard]] std::optional<std::pair<std::size_t, bool>> next_read(ValueId id,
                                                                      std::size_t region) const;
  [[nodiscard]] bool can_repeat(NodeIndex n) const { return repeatable_[n]; }
  /// False where that would bring a weight into a layer that does not need it otherwise.
  [[nodiscard]] bool can_run(const Run& run) const;
  /// True if spilling is allowed, and the node's results are written in chunks. Outside layers,
  /// they must be read so too.
  [[nodiscard]] bool can_spill(NodeIndex n) const;
  [[nodiscard]] bool is_spilled(NodeIndex n) const { return spilled_[n]; }

  [[nodiscard]] std::int64_t kept_bytes(std::size_t region) const;
  /// What a region holds for itself, with no limit.
  [[nodiscard]] std::int64_t body_bytes(std::size_t region) const { return bodies_[region]; }
  [[nodiscard]] std::int64_t bytes(std::size_t region) const { return bytes_.at(region); }
  [[nodiscard]] std::size_t peak_region() const { return bytes_.argmax(); }
  [[nodiscard]] std::int64_t peak() const { return regions_.empty() ? 0 : bytes(peak_region()); }
  [[nodiscard]] double seconds() const { return seconds_; }
  [[nodiscard]] double seconds(const Run& run) const;

  /// Both also remove the runs that nothing reads any more. A node's first run cannot be removed.
  void add(const std::vector<Run>& runs);
  void remove(const Run& run);
  /// For many additions in a row: runs and spans follow each, and bytes and seconds wait for
  /// `measure`, which takes as long as the sweeps that changed are large.
  void add_unmeasured(const std::vector<Run>& runs);
  void measure();

  /// Changes can be taken back, to any earlier mark.
  [[nodiscard]] std::size_t mark() const { return journal_.size(); }
  void undo(std::size_t mark);

 private:
  struct Reader {
    NodeIndex node;
    bool local;
  };
  using Halos = std::unordered_map<NodeIndex, Halo>;
  struct Cost {
    double once = 0;
    double each_chunk = 0;
  };

  [[nodiscard]] Cost cost_of(NodeIndex n) const;
  [[nodiscard]] std::int64_t chunk_bytes(ValueId id, std::size_t region, const Halos& halos) const;
  [[nodiscard]] std::int64_t limited_body(std::size_t region) const;
  [[nodiscard]] std::int64_t measure_body(std::size_t region, const Halos& halos);
  void measure(std::size_t region);
  void hold_results();
  void stage_weights();
  [[nodiscard]] std::int64_t measure_staged(std::size_t region) const;
  void toggle(const Run& run);
  void change(const Run& run);
  void settle(bool prune);
  void update(ValueId id);
  void count(ValueId id, const std::vector<Span>& spans, const std::vector<Span>& except, int sign);
  [[nodiscard]] std::size_t zone_of(std::size_t region) const;

  const Dataflow* flow_;
  const Splitting* splitting_;
  std::vector<Region> regions_;
  Assumptions assumptions_;
  std::vector<ValueId> values_;
  std::vector<bool> partial_;  // by value: a chunk gives only a part of it
  std::vector<std::vector<Reader>> readers_;
  std::vector<Cost> costs_;
  std::vector<bool> spilled_;
  std::vector<bool> repeatable_;
  std::vector<std::int64_t> extents_;  // by region; 0 for a whole one
  std::vector<std::vector<std::size_t>> runs_;
  std::vector<std::vector<Span>> spans_;
  /// By value, a bit for each 64th of the regions in which it is kept: a quick way to rule most
  /// out.
  std::vector<std::uint64_t> zones_;
  RangeMax bytes_;
  std::vector<std::int64_t> bodies_;
  WeightNeeds weights_;               // by region
  std::vector<std::int64_t> staged_;  // by region: the spilled values that it reads whole
  std::vector<double> overlaps_;      // by region: the time that goes into halos
  double seconds_ = 0;
  std::vector<Run> journal_;
  std::vector<NodeIndex> stale_nodes_;
  std::vector<std::size_t> stale_regions_;
  /// By value, for measure_body, which leaves them 0: the bytes of its chunk, plus one.
  std::vector<std::int64_t> live_;
};

}  // namespace koila
