#include "passes/schedule/indices.h"

#include <algorithm>
#include <set>

#include "compiler/ir/operator.h"
#include "passes/schedule/halos.h"

namespace koila {
namespace {

constexpr std::size_t kLargestValues = 4;
constexpr std::size_t kMaxIndices = 5;
/// A ragged extent is a maximum of at most this many symbolic sizes.
constexpr std::size_t kMaxLengths = 16;
/// About how many values as large as the seed's a chunk holds at once.
constexpr std::int64_t kLiveValues = 4;

/// The bytes that a splitting leaves whole, or makes whole at a barrier.
std::int64_t whole_bytes(const Dataflow& flow, const Splitting& splitting) {
  std::int64_t bytes = 0;
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    for (const Read& read : splitting.reads[n]) {
      if (read.value && (!read.local || !splitting.splits[n])) bytes += flow.bytes(*read.value);
    }
  }
  return bytes;
}

/// The strides of the graph's windows, and whether any window is uneven.
std::pair<std::set<std::int64_t>, bool> strides_of(const Dataflow& flow) {
  std::set<std::int64_t> strides;
  bool uneven = false;
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    const std::vector<Factor>& factors = flow.factors(n).factors;
    if (std::ranges::none_of(factors, [](const Factor& f) { return f.window.has_value(); }))
      continue;
    for (const Factor& factor : factors) {
      uneven = uneven || factor.uneven;
      if (factor.kind == Factor::Kind::whole) strides.insert(factor.size.constant().value_or(1));
    }
  }
  strides.erase(1);
  return {strides, uneven};
}

/// Gives a ragged index the least extent that covers every tensor that it cuts.
bool cover(const Dataflow& flow, Splitting& splitting) {
  std::vector<Size> lengths;
  const auto add = [&](ValueId id, const std::optional<Cut>& cut) {
    if (!cut) return;
    const Size length = ceil_div(flow.graph().type(id).shape[cut->dim], cut->part.inner);
    const auto longer = [&](const Size& other) { return provably_at_most(length, other); };
    if (std::ranges::any_of(lengths, longer)) return;
    std::erase_if(lengths, [&](const Size& other) { return provably_at_most(other, length); });
    lengths.push_back(length);
  };
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    const auto& split = splitting.splits[n];
    if (!split) continue;
    const Factors& factors = flow.factors(n);
    for (std::size_t i = 0; i < factors.operands.size(); ++i)
      add(flow.node(n).operands[i], cut_by(factors, factors.operands[i], *split));
    for (const ValueId result : flow.node(n).results) add(result, cut_of(flow, splitting, result));
    if (lengths.size() > kMaxLengths) return false;
  }
  if (lengths.empty()) return false;
  Size extent = lengths[0];
  for (const Size& length : lengths) extent = max(extent, length);
  for (auto& split : splitting.splits) {
    if (split) split->part.extent = extent;
  }
  return true;
}

struct Trial {
  Splitting splitting;
  std::int64_t bytes = INT64_MAX;  // what stays whole, and the shortest chunk
};

/// Propagates a seed in steps of so many elements.
Trial try_steps(const Dataflow& flow, Seed seed, std::int64_t step) {
  Part& part = seed.cut.part;
  const auto extent = part.ragged ? ceil_div(part.extent, step) : divide_exactly(part.extent, step);
  if (!extent || flow.hint(*extent) < 2) return {};
  part.extent = *extent;
  part.inner = step;
  Splitting splitting = propagate(flow, {seed});
  if (part.ragged && !cover(flow, splitting)) return {};
  const std::int64_t bytes =
      whole_bytes(flow, splitting) + (flow.bytes(seed.value) / flow.hint(*extent) * kLiveValues);
  return {std::move(splitting), bytes};
}

/// A stride lets an index through only in steps of that many elements, so coarser steps are tried
/// while they save memory.
Trial best_steps(const Dataflow& flow, const Seed& seed, const std::set<std::int64_t>& strides) {
  Trial best = try_steps(flow, seed, 1);
  for (std::int64_t step = 1, tried = 0; step != tried;) {
    tried = step;
    for (const std::int64_t stride : strides) {
      if (Trial coarser = try_steps(flow, seed, tried * stride); coarser.bytes < best.bytes) {
        best = std::move(coarser);
        step = tried * stride;
      }
    }
  }
  return best;
}

/// Ragged chunks cost copies, so they are taken only where they leave less whole.
Splitting propagate_in_steps(const Dataflow& flow, Seed seed) {
  const auto [strides, uneven] = strides_of(flow);
  Trial even = best_steps(flow, seed, strides);
  if (uneven && seed.cut.part.outer == 1) {
    seed.cut.part.ragged = true;
    if (Trial ragged = best_steps(flow, seed, strides); ragged.bytes < even.bytes)
      return std::move(ragged.splitting);
  }
  return std::move(even.splitting);
}

std::vector<Splitting> along_largest_values(const Dataflow& flow, int depth) {
  std::vector<ValueId> values;
  for (const Node& node : flow.graph().nodes) {
    if (!node.op->is_free()) values.insert(values.end(), node.results.begin(), node.results.end());
  }
  std::ranges::stable_sort(values, std::greater<>(), [&](ValueId id) { return flow.bytes(id); });

  std::vector<Splitting> splittings;
  std::vector<Shape> tried;
  for (const ValueId value : values) {
    const Shape& shape = flow.graph().type(value).shape;
    if (std::ranges::count(tried, shape) > 0) continue;
    if (tried.size() == kLargestValues) break;
    tried.push_back(shape);
    for (int dim = 0; dim < std::ssize(shape) && splittings.size() < kMaxIndices; ++dim) {
      // The chunks of the sweeps around it stay as they are.
      Cut cut{dim, {1, shape[dim], 1}};
      for (int outer = 0; outer < depth; ++outer) {
        if (const auto rest = divide_exactly(cut.part.extent, length_symbol(outer))) {
          cut.part = {cut.part.outer * length_symbol(outer), *rest, 1};
        }
      }
      // So does a batch of one.
      for (const Symbol symbol : cut.part.extent.symbols()) {
        const auto rest = divide_exactly(cut.part.extent, symbol);
        if (rest && flow.hint(symbol) == 1) cut.part = {cut.part.outer * symbol, *rest, 1};
      }
      const auto gives = [&](const Splitting& other) {
        const auto own = cut_of(flow, other, value);
        return own && own->dim == dim && own->part.outer == cut.part.outer;
      };
      if (flow.hint(cut.part.extent) < 2 || std::ranges::any_of(splittings, gives)) continue;
      const std::string source = label(flow.node(flow.producer(value).value_or(0)));
      const std::string name =
          cut.part.extent.symbol() ? cut.part.extent.text() : concat("axis ", dim, " of ", source);
      if (Splitting splitting = propagate_in_steps(flow, {value, cut, name}); gives(splitting)) {
        splittings.push_back(std::move(splitting));
      }
    }
  }
  return splittings;
}

}  // namespace

std::vector<Splitting> inner_splittings(const Dataflow& flow, int depth) {
  std::vector<Splitting> splittings;
  for (Splitting& splitting : along_largest_values(flow, depth)) {
    splittings.push_back(splitting);
    if (!splitting.has_halos) continue;
    const auto split = std::ranges::find_if(splitting.splits, &std::optional<Split>::has_value);
    const std::int64_t grains = flow.hint(split->value().part.extent) * splitting.grain;
    for (const std::int64_t limit : {grains / 8, std::int64_t{0}}) {
      if (limit_halos(splitting, limit)) splittings.push_back(splitting);
    }
  }
  return splittings;
}

}  // namespace koila
