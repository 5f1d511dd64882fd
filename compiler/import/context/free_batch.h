#pragma once

// Frees the batch of a file that was exported at one size. The model is read with a symbol in that
// size's place, and constant shapes are given the symbol where the samples lie. The proof is that
// no node mixes samples, but for means and losses: each sample then gets what the file gives it.

#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "compiler/import/context/axis_tracker.h"
#include "compiler/ops/math.h"

namespace koila {

class FreeBatch {
 public:
  FreeBatch(const Graph& graph, Symbol batch, std::int64_t exported);

  /// A reshape's target, for any batch.
  Shape target(Expr x, const Shape& shape);
  /// Repeats for each sample those parts of a concatenation that belong to none.
  void spread(std::vector<Expr>& parts);
  /// x at any batch size, if `dim` has the exported one and x is the same all along it. Else x.
  [[nodiscard]] Expr stretch(Expr x, int dim) const;
  /// The nodes of this source are right for any batch, though they reduce it.
  void allow(const std::string& source) { allowed_.insert(source); }
  /// Throws Error, with the reason, unless there is a proof.
  void prove(const Graph& graph);

 private:
  void catch_up(const Graph& graph);
  /// A file for one sample does not say whether a mean or a random draw is each sample's own.
  void check_nothing_shared(const Graph& graph, const Node& node, AxisTracker::Step step);

  Symbol batch_;
  std::int64_t exported_;
  AxisTracker tracker_;
  std::set<std::string> allowed_;
  std::unordered_map<ValueId, std::string> pooled_;  // made from a mean over the batch, and whose
  std::size_t nodes_seen_ = 0;
};

}  // namespace koila
