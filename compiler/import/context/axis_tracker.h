#pragma once

#include <optional>
#include <unordered_map>

#include "compiler/ir/factors.h"
#include "compiler/ir/graph.h"

namespace koila {

/// Follows one axis through a graph, by its operators' factors.
class AxisTracker {
 public:
  enum class Step : std::uint8_t {
    apart,    // no operand has the axis
    along,    // each position is computed from the same position
    reduces,  // positions are combined
    mixes,    // anything else
  };

  /// The axis is dimension `dim` of this value.
  void start(const Graph& graph, ValueId value, int dim);
  void set(ValueId value, const Cut& cut) { cuts_[value] = cut; }
  /// Goes on through a node, after those that make its operands.
  Step follow(const Graph& graph, const Node& node);
  [[nodiscard]] std::optional<Cut> cut_of(ValueId value) const;

 private:
  std::unordered_map<ValueId, Cut> cuts_;
};

}  // namespace koila
