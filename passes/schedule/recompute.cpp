#include "passes/schedule/recompute.h"

#include <algorithm>
#include <set>
#include <span>
#include <utility>

#include "compiler/ir/operator.h"

namespace koila {
namespace {

/// A value this many times smaller than another is not worth recomputing for it.
constexpr std::int64_t kNegligible = 8;
/// A spilled value is staged for each call that names it, so a small one saves nothing.
constexpr std::int64_t kSpillOverhead = 256 << 10;
/// The most nodes that one drop may repeat.
constexpr std::size_t kLongestChain = 256;
constexpr std::int64_t kTiny = 256;
/// The most nodes that one search weighs. It bounds compile time for very deep networks, and counts
/// work and not seconds, so that a floor is the same on every run.
constexpr std::size_t kMostEffort = 3'000'000;
/// Only this many of the dearest runs are offered back, for the same reason.
constexpr std::size_t kMostGivenBack = 512;

struct Drop {
  ValueId value{};
  std::vector<Run> runs;
  std::int64_t freed = 0;
  double seconds = 0;

  [[nodiscard]] double gain() const {
    return static_cast<double>(freed) / std::max(seconds, 1e-12);
  }
};

/// Works out how not to hold a value during one region.
class DropPlanner {
 public:
  DropPlanner(const Residency& residency, std::size_t peak) : residency_(residency), peak_(peak) {}

  /// Operands of up to `small` bytes are held in the value's place, and larger ones recomputed.
  [[nodiscard]] std::optional<Drop> plan(ValueId value, std::int64_t small) const {
    const auto producer = residency_.flow().producer(value);
    if (!producer || !residency_.can_repeat(*producer) || residency_.is_spilled(*producer) ||
        residency_.runs(*producer).empty() || residency_.runs(*producer).front() > peak_) {
      return std::nullopt;
    }
    const Residency::Span span = residency_.source(value, peak_, true);
    if (span.last == span.first || span.last < peak_) return std::nullopt;

    Drop drop{value, {}, residency_.flow().bytes(value)};
    const bool is_sweep = residency_.regions()[peak_].extent.has_value();
    for (std::size_t from = peak_; from <= span.last;) {
      const auto read = residency_.next_read(value, from);
      if (!read || read->first > span.last) break;
      // A sweep can make its own chunks, but a whole node needs the value there.
      if (!read->second || (read->first == peak_ && !is_sweep)) return std::nullopt;
      if (read->first != span.first && !repeat(*producer, read->first, small, drop))
        return std::nullopt;
      if (read->first > peak_) break;
      from = peak_ + 1;
    }
    return drop.freed > 0 && !drop.runs.empty() ? std::optional(drop) : std::nullopt;
  }

 private:
  bool repeat(NodeIndex head, std::size_t region, std::int64_t small, Drop& drop) const {
    std::set<NodeIndex> seen{head};
    std::set<ValueId> held;
    for (std::vector<NodeIndex> open{head}; !open.empty();) {
      const NodeIndex n = open.back();
      open.pop_back();
      drop.runs.push_back({n, region});
      drop.seconds += residency_.seconds({n, region});
      if (seen.size() > kLongestChain) return false;
      for (const Read& read : residency_.splitting().reads[n]) {
        if (!read.value || costs_nothing(*read.value, region, read.local)) continue;
        const std::int64_t bytes = residency_.flow().bytes(*read.value);
        if (read.local && bytes > small && residency_.can_repeat(read.producer)) {
          if (seen.insert(read.producer).second) open.push_back(read.producer);
        } else if (held.insert(*read.value).second) {
          drop.freed -= bytes;
        }
      }
    }
    return true;
  }

  /// True if reading the value in this region adds nothing at the peak.
  [[nodiscard]] bool costs_nothing(ValueId value, std::size_t region, bool local) const {
    const Residency::Span span = residency_.source(value, region, local);
    return residency_.is_spilled(residency_.flow().producer(value).value_or(0)) ||
           span.first > peak_ || span.first == region ||
           (span.last > span.first && span.last >= peak_);
  }

  const Residency& residency_;
  std::size_t peak_;
};

std::optional<Drop> spill_drop(const Residency& residency, ValueId value, std::size_t peak) {
  const NodeIndex n = residency.flow().producer(value).value_or(0);
  const auto covers = [&](const Residency::Span& span) {
    return span.first < span.last && span.first <= peak && peak <= span.last;
  };
  if (!residency.can_spill(n) || residency.is_spilled(n) ||
      std::ranges::none_of(residency.spans(value), covers)) {
    return std::nullopt;
  }
  return Drop{value,
              {{n, kSpill}},
              residency.flow().bytes(value) - kSpillOverhead,
              residency.seconds({n, kSpill})};
}

std::optional<Drop> best_drop(const Residency& residency, ValueId value, std::size_t peak) {
  const DropPlanner planner(residency, peak);
  const std::int64_t bytes = residency.flow().bytes(value);
  std::optional<Drop> best;
  for (const auto& drop :
       {planner.plan(value, bytes / kNegligible), planner.plan(value, bytes * 2 / 3),
        spill_drop(residency, value, peak)}) {
    if (drop && drop->freed > 0 && (!best || drop->gain() > best->gain())) best = drop;
  }
  return best;
}

/// One round of drops at the peak, among these values. False if none helps.
bool drop_some(Residency& residency, std::size_t peak, std::span<const ValueId> values,
               std::int64_t room, std::size_t& effort) {
  std::vector<Drop> drops;
  for (const ValueId value : values) {
    auto drop = best_drop(residency, value, peak);
    effort += drop ? drop->runs.size() : 1;
    if (drop) drops.push_back(std::move(*drop));
  }
  std::ranges::stable_sort(drops, std::greater<>(), &Drop::gain);

  // Ranking is the slow part, so a long list gives several drops. Each is worked out again, as the
  // ones before it may have taken its operands.
  const std::size_t wanted = 1 + (drops.size() / 48);
  std::size_t taken = 0;
  for (const Drop& ranked : drops) {
    if (taken == wanted || residency.bytes(peak) <= room) break;
    const auto drop = best_drop(residency, ranked.value, peak);
    if (!drop || drop->gain() < ranked.gain() * 0.9) continue;
    const std::int64_t before = residency.bytes(peak);
    const std::size_t mark = residency.mark();
    residency.add(drop->runs);
    if (residency.bytes(peak) < before) {
      ++taken;
    } else {
      residency.undo(mark);
    }
  }
  return taken > 0;
}

/// Most kept values are tiny statistics, which are looked at only when no large one helps.
bool lower_peak(Residency& residency, std::int64_t room, std::size_t& effort) {
  const std::size_t peak = residency.peak_region();
  std::vector<ValueId> held = residency.held_at(peak);
  const auto bytes = [&](ValueId id) { return residency.flow().bytes(id); };
  if (held.empty()) return false;
  const std::int64_t tiny = bytes(std::ranges::max(held, {}, bytes)) / kTiny;
  const auto small =
      std::ranges::stable_partition(held, [&](ValueId id) { return bytes(id) > tiny; });
  return drop_some(residency, peak, {held.begin(), small.begin()}, room, effort) ||
         drop_some(residency, peak, small, room, effort);
}

std::vector<Run> repeated_runs(const Residency& residency) {
  std::vector<Run> runs;
  for (NodeIndex n = 0; n < residency.flow().size(); ++n) {
    for (std::size_t i = 1; i < residency.runs(n).size(); ++i)
      runs.push_back({n, residency.runs(n)[i]});
    if (residency.is_spilled(n)) runs.push_back({n, kSpill});
  }
  return runs;
}

void give_back(Residency& residency, std::int64_t room, const std::vector<Run>& cheap) {
  std::vector<Run> runs;
  std::ranges::set_difference(repeated_runs(residency), cheap, std::back_inserter(runs));
  std::ranges::stable_sort(runs, std::greater<>(),
                           [&](const Run& run) { return residency.seconds(run); });
  runs.resize(std::min(runs.size(), kMostGivenBack));
  for (const Run& run : runs) {
    const auto& regions = residency.runs(run.node);
    const bool repeated =
        std::ranges::binary_search(regions, run.region) && regions.front() != run.region;
    if (!repeated && run.region != kSpill) continue;
    const double before = residency.seconds();
    const std::size_t mark = residency.mark();
    residency.remove(run);
    if (residency.seconds() >= before || residency.peak() > room) residency.undo(mark);
  }
}

/// The runs that make a value in this region from one that is held anyway, or none.
std::vector<Run> cheap_chain(const Residency& residency, NodeIndex n, std::size_t region) {
  const Dataflow& flow = residency.flow();
  const bool is_sweep = residency.regions()[region].extent.has_value();
  for (std::vector<Run> chain; flow.node(n).op->is_pointwise() && chain.size() < 8;) {
    if (!residency.can_repeat(n)) break;
    chain.push_back({n, region});
    const std::int64_t bytes = flow.bytes(flow.node(n).results[0]);
    std::set<ValueId> large;
    for (const ValueId operand : flow.node(n).operands) {
      const auto producer = flow.producer(flow.root(operand));
      const bool literal = producer && flow.node(*producer).op->is_free();
      if (!literal && flow.bytes(flow.root(operand)) * kNegligible > bytes)
        large.insert(flow.root(operand));
    }
    if (large.size() > 1) return {};
    const auto& reads = residency.splitting().reads[n];
    const auto read = std::ranges::find_if(
        reads, [&](const Read& one) { return one.value && large.contains(*one.value); });
    if (read == reads.end()) return chain;  // a leaf, or nothing large
    if (!read->local || flow.bytes(*read->value) > bytes) return {};
    const Residency::Span span = residency.source(*read->value, region, true);
    if (span.last >= region || (is_sweep && span.last > span.first)) return chain;
    n = read->producer;
  }
  return {};
}

bool fuses(const Node& node) { return node.op->is_pointwise() || node.op->is(Builtin::reduce); }

/// True if pointwise nodes in these two regions cannot share a loop.
bool has_kernel_between(const Residency& residency, std::size_t first, std::size_t last) {
  for (std::size_t s = first + 1; s < last; ++s) {
    const Region& region = residency.regions()[s];
    if (region.extent ||
        (!region.nodes.empty() && residency.flow().node(region.nodes.back()).op->lower))
      return true;
  }
  return false;
}

}  // namespace

void recompute_cheap_values(Residency& residency) {
  for (const ValueId value : residency.values()) {
    const NodeIndex n = residency.flow().producer(value).value_or(0);
    if (!residency.flow().node(n).op->is_pointwise() || residency.runs(n).empty()) continue;
    std::size_t made = residency.runs(n).front();
    for (auto read = residency.next_read(value, made + 1); read && read->second;
         read = residency.next_read(value, made + 1)) {
      const auto previous = std::exchange(made, read->first);
      const Region& region = residency.regions()[made];
      // Outside a sweep it is free only if it fuses with its reader, and useful only across a gap.
      const bool worthwhile = region.extent || (has_kernel_between(residency, previous, made) &&
                                                fuses(residency.flow().node(region.nodes.back())));
      if (worthwhile) residency.add(cheap_chain(residency, n, made));
    }
  }
}

void recompute_to_fit(Residency& residency, std::int64_t room) {
  if (residency.peak() <= room) return;
  const std::vector<Run> cheap = repeated_runs(residency);
  const double limit = residency.seconds() * (1 + kMaxRecomputeFactor);
  // Many regions can stand at nearly one height, and the peak falls only when they all have.
  const std::size_t patience = 100 + (2 * residency.regions().size());
  std::int64_t least = residency.peak();
  std::size_t best = residency.mark();
  std::size_t effort = 0;
  for (std::size_t idle = 0; least > room && idle < patience && effort < kMostEffort; ++idle) {
    if (!lower_peak(residency, room, effort) || residency.seconds() > limit) break;
    if (const std::int64_t peak = residency.peak(); peak < least) {
      least = peak;
      best = residency.mark();
      idle = 0;
    }
  }
  residency.undo(best);
  give_back(residency, std::max(room, least), cheap);
}

}  // namespace koila
