#include "passes/schedule/sink.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "compiler/ir/operator.h"

namespace koila {
namespace {

constexpr std::int64_t kLeastSunkBytes = std::int64_t{16} << 10U;
/// A forward pass, a backward pass and a tied weight's second use. What is read more often, as a
/// recurrent layer's weight is, does better to be made once.
constexpr std::size_t kMostSunkReads = 4;
constexpr std::size_t kLongestSunkChain = 128;

/// By value: whether it is fixed, and whether a weight is among what it is made from.
std::pair<std::vector<bool>, std::vector<bool>> origins_of(const Dataflow& flow) {
  std::vector<bool> fixed(flow.graph().types.size());
  std::vector<bool> of_weights(fixed.size());
  for (const Leaf& leaf : flow.graph().leaves)
    fixed[index(leaf.value)] = of_weights[index(leaf.value)] = is_weight(leaf.role);
  for (const Node& node : flow.graph().nodes) {
    const bool all =
        std::ranges::all_of(node.operands, [&](ValueId id) { return fixed[index(id)]; });
    const bool any =
        std::ranges::any_of(node.operands, [&](ValueId id) { return of_weights[index(id)]; });
    for (const ValueId result : node.results) {
      fixed[index(result)] = all && !node.op->has_effect() && !node.op->is(Builtin::empty);
      of_weights[index(result)] = fixed[index(result)] && any;
    }
  }
  return {fixed, of_weights};
}

}  // namespace

void sink(const Dataflow& flow, Splitting& splitting) {
  std::vector<bool> of_weights;
  std::tie(splitting.fixed, of_weights) = origins_of(flow);
  splitting.sunk.resize(flow.size());
  splitting.sunk_bytes.resize(flow.size());
  const auto is_of_weights = [&](NodeIndex n) {
    const auto& results = flow.node(n).results;
    return !results.empty() && of_weights[index(results[0])];
  };
  std::vector<std::size_t> reads(flow.size());
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    for (const Read& read : splitting.reads[n]) reads[read.producer] += is_of_weights(n) ? 0 : 1;
  }

  std::vector<std::size_t> lengths(flow.size(), 1);
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    const Node& node = flow.node(n);
    std::vector<Read> kept;
    for (const Read& read : std::exchange(splitting.reads[n], {})) {
      if (!splitting.sunk[read.producer]) {
        kept.push_back(read);
        continue;
      }
      lengths[n] += lengths[read.producer];
      // A value is made beside the one that it is made from.
      splitting.sunk_bytes[n] =
          std::max({splitting.sunk_bytes[n], splitting.sunk_bytes[read.producer],
                    2 * flow.bytes(read.value.value())});
      for (Read earlier : splitting.reads[read.producer]) {
        earlier.local = !splitting.splits[n] && !splitting.splits[earlier.producer];
        kept.push_back(earlier);
      }
    }
    splitting.reads[n] = std::move(kept);
    splitting.sunk[n] = is_of_weights(n) && !node.op->is_free() && !node.pinned &&
                        !splitting.splits[n] && flow.bytes(node.results[0]) >= kLeastSunkBytes &&
                        reads[n] <= kMostSunkReads && lengths[n] <= kLongestSunkChain;
  }
}

std::int64_t sinkable_bytes(const Graph& graph) {
  const Dataflow flow(graph);
  Splitting splitting = propagate(flow, {});
  sink(flow, splitting);
  std::vector<bool> read(flow.size());
  for (NodeIndex n = 0; n < flow.size(); ++n) {
    if (splitting.sunk[n] || flow.node(n).op->is_free()) continue;
    for (const ValueId operand : flow.node(n).operands) {
      if (const auto producer = flow.producer(flow.root(operand))) read[*producer] = true;
    }
  }
  std::int64_t bytes = 0;
  for (NodeIndex n = 0; n < flow.size(); ++n)
    bytes += splitting.sunk[n] && read[n] ? flow.bytes(flow.node(n).results[0]) : 0;
  return bytes;
}

}  // namespace koila
