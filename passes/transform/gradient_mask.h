#pragma once

#include <map>
#include <utility>
#include <vector>

#include "compiler/ir/builder.h"

namespace koila {

/// A set of a pause's outputs, by their positions.
using OutputSet = std::vector<bool>;

/// Makes a gradient zero in the steps that use none of the outputs behind it. Those outputs'
/// gradients are zeros already, but zero times infinity is NaN.
class GradientMask {
 public:
  /// `unused` has a bool for each output.
  explicit GradientMask(Expr unused) : unused_(unused) {}

  Expr apply(Expr gradient, const OutputSet& from);
  /// The same for a sum over the batch. This zeroes the operands of the products that make it, so
  /// that they still add straight into a weight's gradient, with no accumulator of their own.
  Expr apply_before_sums(Expr gradient, const OutputSet& from);

 private:
  Expr none_used(const OutputSet& outputs);

  Expr unused_;
  std::map<OutputSet, Expr> conditions_;
  std::map<std::pair<ValueId, ValueId>, Expr> masked_;  // by the gradient and the condition
};

}  // namespace koila
