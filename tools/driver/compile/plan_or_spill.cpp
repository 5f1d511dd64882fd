#include "tools/driver/compile/plan_or_spill.h"

#include <utility>

#include "runtime/plan/spill.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"

namespace koila {

Compiled plan_or_spill(Graph model, PlanOptions options, std::optional<Graph> eval) {
  if (options.device != "cpu" && options.spill.empty() && options.stages == 1) {
    try {
      return make_plan(model, options, eval);
    } catch (const BudgetError& error) {
      model.notes.push_back(concat("it spills to the host's memory, since it would need ",
                                   format_bytes(error.required_bytes()), " without"));
      options.spill = kSpillToHost;
      options.observe = nullptr;
    }
  }
  return make_plan(std::move(model), options, std::move(eval));
}

}  // namespace koila
