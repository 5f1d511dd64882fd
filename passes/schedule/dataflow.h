#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "compiler/ir/factors.h"
#include "compiler/ir/graph.h"
#include "runtime/cost/cost_model.h"

namespace koila {

/// A node's position in its graph.
using NodeIndex = std::size_t;

/// Facts about a graph that hold whatever is split. Views are transparent here: the planner deals
/// in the values that own memory, and each reader looks at them through its own views.
class Dataflow {
 public:
  explicit Dataflow(const Graph& graph);

  [[nodiscard]] const Graph& graph() const { return *graph_; }
  [[nodiscard]] const Node& node(NodeIndex n) const { return graph_->nodes[n]; }
  [[nodiscard]] std::size_t size() const { return graph_->nodes.size(); }
  [[nodiscard]] const Factors& factors(NodeIndex n) const { return *factors_[n]; }
  [[nodiscard]] std::optional<NodeIndex> producer(ValueId id) const {
    return producers_[index(id)];
  }
  [[nodiscard]] std::size_t reader_count(ValueId id) const { return reader_counts_[index(id)]; }
  /// The value that this one is a view of, or itself.
  [[nodiscard]] ValueId root(ValueId id) const { return roots_[index(id)]; }
  /// At the hints.
  [[nodiscard]] std::int64_t bytes(ValueId id) const { return bytes_[index(id)]; }
  [[nodiscard]] std::int64_t hint(const Size& size) const { return size.evaluate(hints_); }
  [[nodiscard]] double arithmetic_seconds(NodeIndex n, const CostModel& cost_model) const;
  /// The factors of a value, in the node that makes it.
  [[nodiscard]] const DimFactors& result_factors(NodeIndex producer, ValueId id) const;

  /// The cut of the root that gives this cut of a view, if there is one.
  [[nodiscard]] std::optional<Cut> to_root(ValueId id, Cut cut) const;
  /// What a cut of the root is in a view, if the view keeps it.
  [[nodiscard]] std::optional<Cut> from_root(ValueId id, const Cut& cut) const;

 private:
  const Graph* graph_;
  Bindings hints_;
  std::vector<std::shared_ptr<const Factors>> factors_;  // nodes that are alike share theirs
  std::vector<std::optional<NodeIndex>> producers_;
  std::vector<std::size_t> reader_counts_;
  std::vector<ValueId> roots_;
  std::vector<std::int64_t> bytes_;
};

}  // namespace koila
