#include "compiler/import/context/suppression.h"

#include "runtime/support/fail.h"

namespace koila {

std::vector<Expr> suppress(ImportContext& context, Expr boxes, Expr scores,
                           const Suppression& how) {
  if (boxes.rank() != 3 || scores.rank() != 3)
    fail("the boxes ", boxes.type(), " do not suit the scores ", scores.type());
  const auto [sorted, order] = topk(detach(scores), 2, scores.size(2), true);
  Shape shape = scores.shape();
  shape.emplace_back(4);
  const Expr wide = cast(detach(boxes), accumulator_type(boxes.dtype()));
  const Expr ranked =
      gather(expand(unsqueeze(wide, 1), shape), 2, expand(unsqueeze(order, 3), shape));
  const Expr eligible = how.least_score ? lt(scalar_like(sorted, *how.least_score), sorted)
                                        : full(context, scores.shape(), DType::boolean, 1);
  const Expr kept =
      context.node("koila::suppress", {eligible, ranked},
                   {{"dim", Size(2)}, {"threshold", how.overlap}, {"limit", Size(how.limit)}});
  const std::vector<Expr> at = context.nonzero(kept);
  const Expr place = context.nonzero(flatten(kept, 0, 3))[0];
  return {at[0], at[1], take(flatten(order, 0, 3), 0, place)};
}

}  // namespace koila
