// The operators that only a recording has.

#include <algorithm>

#include "compiler/import/torch/aten/call.h"
#include "compiler/ops/pullback.h"

namespace koila {

void add_aten_recorded(AtenTable& t) {
  // PyTorch has already told the user's code this result's type.
  t.add("koila::expect", [](AtenCall& c) -> AtenResult {
    const Shape recorded = c.sizes("size");
    const auto agree = [&](const Size& a, const Size& b) { return c.context.hint(a) == b; };
    if (!std::ranges::equal(c.x().shape(), recorded, agree))
      fail("it gives ", c.x().type(), " where PyTorch has ", recorded);
    return cast(c.x(), c.dtype(c.x().dtype()));
  });
  t.add("koila::variable",
        [](AtenCall& c) -> AtenResult { return variable(c.x(), c.integer("position")); });
  t.add("koila::pullback", [](AtenCall& c) -> AtenResult {
    return pullback(c.tensors(c.get("results")), c.tensors(c.get("gradients")),
                    c.tensors(c.get("variables")));
  });
}

}  // namespace koila
