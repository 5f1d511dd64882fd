#include "passes/schedule/recompute.h"

#include <algorithm>
#include <array>
#include <map>
#include <queue>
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
/// And the most sweeps that they may spread over.
constexpr std::size_t kMostSweepsBack = 4;
constexpr std::int64_t kTiny = 256;
/// The most nodes that a search weighs for each node of the graph, which keeps compile time linear.
/// It counts work and not seconds, so that a floor is the same on every run.
constexpr std::size_t kEffortPerNode = 1000;
constexpr std::size_t kLeastEffort = 2'000'000;
/// Each round weighs so many nodes again for values that it has weighed before.
constexpr std::size_t kEffortPerRound = 1024;
/// Giving back is not expected to save more than this factor of the time.
constexpr double kMostSaved = 1.5;
/// Only this many of the dearest runs are offered back, since each has its sweep measured again.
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
  explicit DropPlanner(const Residency& residency)
      : residency_(residency),
        repeated_(residency.flow().size()),
        held_(residency.flow().graph().types.size()) {}

  /// The nodes that it has weighed.
  [[nodiscard]] std::size_t effort() const { return effort_; }

  std::optional<Drop> best(ValueId value, std::size_t peak) {
    peak_ = peak;
    ++effort_;
    const std::int64_t bytes = residency_.flow().bytes(value);
    std::optional<Drop> best;
    const auto consider = [&](std::optional<Drop> drop) {
      if (drop && drop->freed > 0 && (!best || drop->gain() > best->gain())) best = std::move(drop);
    };
    smallest_repeated_ = INT64_MAX;
    consider(recompute(value, bytes / kNegligible));
    if (smallest_repeated_ <= bytes * 2 / 3) consider(recompute(value, bytes * 2 / 3));
    consider(spill(value));
    return best;
  }

 private:
  using Heads = std::map<std::size_t, std::vector<NodeIndex>, std::greater<>>;  // by region

  /// Operands of up to `small` bytes are held in the value's place, and larger ones recomputed.
  std::optional<Drop> recompute(ValueId value, std::int64_t small) {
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
      if (read->first == peak_ && !(read->second && is_sweep)) return std::nullopt;
      const auto region = read->second ? read->first : sweep_before(read->first, *producer);
      if (!region || (*region != span.first && !repeat(*producer, *region, small, drop)))
        return std::nullopt;
      if (read->first > peak_) break;
      from = peak_ + 1;
    }
    return drop.runs.empty() ? std::nullopt : std::optional(std::move(drop));
  }

  /// For a reader that needs all of a value: the last sweep before it that could make the value.
  [[nodiscard]] std::optional<std::size_t> sweep_before(std::size_t reader, NodeIndex n) const {
    const std::vector<Region>& regions = residency_.regions();
    const Region& home = regions[residency_.runs(n).front()];
    if (!home.extent || residency_.splitting().has_halos) return std::nullopt;
    for (std::size_t s = reader; s-- > peak_ + 1;) {
      if (regions[s].extent == home.extent && regions[s].index == home.index) return s;
    }
    return std::nullopt;
  }

  /// What the work needs whole is made again too, in an earlier sweep, and so on back from there.
  bool repeat(NodeIndex head, std::size_t region, std::int64_t small, Drop& drop) {
    if (!residency_.can_run({head, region})) return false;
    holding_ = ++walks_;
    Heads heads{{region, {head}}};
    for (std::size_t sweeps = 1; !heads.empty(); ++sweeps) {
      auto next = heads.extract(heads.begin());
      open_ = std::move(next.mapped());
      if (!repeat_open(next.key(), small, drop, sweeps < kMostSweepsBack ? &heads : nullptr))
        return false;
    }
    return true;
  }

  bool repeat_open(std::size_t region, std::int64_t small, Drop& drop, Heads* earlier) {
    const std::size_t walk = ++walks_;
    for (std::size_t length = 1; !open_.empty(); ++effort_) {
      const NodeIndex n = open_.back();
      open_.pop_back();
      drop.runs.push_back({n, region});
      drop.seconds += residency_.seconds({n, region});
      if (length > kLongestChain || drop.freed <= 0) return false;
      for (const Read& read : residency_.splitting().reads[n]) {
        if (!read.value || costs_nothing(read, region)) continue;
        const std::int64_t bytes = residency_.flow().bytes(*read.value);
        std::optional<std::size_t> place;
        if (bytes > small && residency_.can_repeat(read.producer)) {
          if (read.local) place = region;
          if (!read.local && earlier != nullptr) place = sweep_before(region, read.producer);
        }
        if (!place || !residency_.can_run({read.producer, *place})) {
          if (std::exchange(held_[index(*read.value)], holding_) != holding_) drop.freed -= bytes;
          continue;
        }
        smallest_repeated_ = std::min(smallest_repeated_, bytes);
        if (std::exchange(repeated_[read.producer], walk) == walk) continue;
        (read.local ? open_ : (*earlier)[*place]).push_back(read.producer);
        ++length;
      }
    }
    return true;
  }

  /// True if reading the value in this region adds nothing at the peak.
  [[nodiscard]] bool costs_nothing(const Read& read, std::size_t region) const {
    const Residency::Span span = residency_.source(*read.value, region, read.local);
    return residency_.is_spilled(read.producer) || span.first > peak_ || span.first == region ||
           (span.last > span.first && span.last >= peak_);
  }

  [[nodiscard]] std::optional<Drop> spill(ValueId value) const {
    const NodeIndex n = residency_.flow().producer(value).value_or(0);
    const auto covers = [&](const Residency::Span& span) {
      return span.first < span.last && span.first <= peak_ && peak_ <= span.last;
    };
    if (!residency_.can_spill(n) || residency_.is_spilled(n) ||
        std::ranges::none_of(residency_.spans(value), covers)) {
      return std::nullopt;
    }
    return Drop{value,
                {{n, kSpill}},
                residency_.flow().bytes(value) - kSpillOverhead,
                residency_.seconds({n, kSpill})};
  }

  const Residency& residency_;
  std::size_t peak_ = 0;
  std::size_t effort_ = 0;
  std::int64_t smallest_repeated_ = 0;
  std::vector<NodeIndex> open_;
  /// By node and by value: the latest walk that met it.
  std::vector<std::size_t> repeated_;
  std::vector<std::size_t> held_;
  std::size_t walks_ = 0;
  std::size_t holding_ = 0;
};

/// Lowers the peak, a round at a time. A deep network holds very many values at each of very many
/// peaks, and a drop changes the gains of few. So values are ranked by their last known gains.
class PeakLowerer {
 public:
  PeakLowerer(Residency& residency, std::int64_t room)
      : residency_(residency),
        room_(room),
        planner_(residency),
        known_(residency.flow().graph().types.size()) {}

  [[nodiscard]] std::size_t effort() const { return planner_.effort() + ranked_; }

  /// False if no drop helps.
  bool round() {
    peak_ = residency_.peak_region();
    ++round_;
    std::vector<ValueId> held = residency_.held_at(peak_);
    const auto bytes = [&](ValueId id) { return residency_.flow().bytes(id); };
    if (held.empty()) return false;
    // Most kept values are tiny statistics, which are looked at only when no large one helps.
    const std::int64_t tiny = bytes(std::ranges::max(held, {}, bytes)) / kTiny;
    const auto small =
        std::ranges::stable_partition(held, [&](ValueId id) { return bytes(id) > tiny; });
    return std::ranges::any_of(std::array{kEffortPerRound, SIZE_MAX}, [&](std::size_t effort) {
      return drop_some({held.begin(), small.begin()}, effort) || drop_some(small, effort);
    });
  }

 private:
  struct Known {
    double gain = 0;  // 0 if it cannot be dropped
    std::size_t round = 0;
    std::size_t made = 0;  // the region from which it was held
  };

  std::optional<Drop> weigh(ValueId value) {
    auto drop = planner_.best(value, peak_);
    known_[index(value)].gain = drop ? drop->gain() : 0;
    known_[index(value)].round = round_;
    return drop;
  }

  /// Weighs the values that are new at this peak, and with this effort others, in turn.
  void refresh(std::span<const ValueId> values, std::size_t effort) {
    for (const ValueId value : values) {
      Known& known = known_[index(value)];
      const std::size_t made = residency_.source(value, peak_, true).first;
      if (std::exchange(known.made, made) != made || known.round == 0) weigh(value);
    }
    const std::size_t start = planner_.effort();
    for (std::size_t i = 0; i < values.size() && planner_.effort() - start < effort; ++i) {
      const ValueId value = values[++turn_ % values.size()];
      if (known_[index(value)].round != round_) weigh(value);
    }
    ranked_ += values.size() / 4;
  }

  bool drop_some(std::span<const ValueId> values, std::size_t effort) {
    refresh(values, effort);
    using Rank = std::pair<double, std::size_t>;  // the least comes first
    std::vector<Rank> ranks;
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (const double gain = known_[index(values[i])].gain; gain > 0) ranks.emplace_back(-gain, i);
    }
    const std::size_t wanted = 1 + (ranks.size() / 48);
    std::size_t taken = 0;
    for (std::priority_queue queue(std::greater<>(), std::move(ranks));
         !queue.empty() && taken < wanted && residency_.bytes(peak_) > room_;) {
      const auto [rank, i] = queue.top();
      queue.pop();
      // Earlier drops may have taken its operands.
      const auto drop = weigh(values[i]);
      if (!drop) continue;
      if (drop->gain() < -rank * 0.9) {
        queue.emplace(-drop->gain(), i);
        continue;
      }
      const std::int64_t before = residency_.bytes(peak_);
      const std::size_t mark = residency_.mark();
      residency_.add(drop->runs);
      if (residency_.bytes(peak_) < before) {
        ++taken;
      } else {
        residency_.undo(mark);
        known_[index(values[i])].gain = 0;
      }
    }
    return taken > 0;
  }

  Residency& residency_;
  std::int64_t room_;
  DropPlanner planner_;
  std::vector<Known> known_;  // by value
  std::size_t peak_ = 0;
  std::size_t round_ = 0;
  std::size_t turn_ = 0;
  std::size_t ranked_ = 0;
};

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
    if (!residency.can_repeat(n) || !residency.can_run({n, region})) break;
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
      if (worthwhile) residency.add_unmeasured(cheap_chain(residency, n, made));
    }
  }
  residency.measure();
}

void recompute_to_fit(Residency& residency, std::int64_t room, double seconds_to_beat) {
  if (residency.peak() <= room) return;
  const std::vector<Run> cheap = repeated_runs(residency);
  const double limit = residency.seconds() * (1 + kMaxRecomputeFactor);
  // Many regions can stand at nearly one height, and the peak falls only when they all have.
  const std::size_t patience = 100 + (2 * residency.regions().size());
  std::int64_t least = residency.peak();
  std::size_t best = residency.mark();
  const std::size_t most_effort =
      std::max(kLeastEffort, kEffortPerNode * residency.values().size());
  PeakLowerer lowerer(residency, room);
  for (std::size_t idle = 0; least > room && idle < patience && lowerer.effort() < most_effort;
       ++idle) {
    if (!lowerer.round() || residency.seconds() > limit) break;
    if (residency.seconds() > seconds_to_beat * kMostSaved) return;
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
