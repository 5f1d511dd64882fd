#pragma once

#include "compiler/import/context/import_context.h"

namespace koila {

struct Suppression {
  double overlap = 0;  // a box goes if its intersection over union with a better one is more
  std::optional<double> least_score;
  std::int64_t limit = INT64_MAX;  // for each sample and class
};

/// Non-maximum suppression of boxes [N, M, 4], as lower and upper corners, by scores [N, C, M].
/// Gives the sample, the class and the number of each box that stays, the best of a class first.
std::vector<Expr> suppress(ImportContext& context, Expr boxes, Expr scores, const Suppression& how);

}  // namespace koila
