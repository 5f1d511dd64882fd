#include "tools/driver/report/inspect.h"

#include <iostream>

#include "runtime/io/atomic_file.h"
#include "runtime/io/distinct_files.h"
#include "runtime/plan/plan_file.h"
#include "runtime/support/budget.h"
#include "tools/driver/report/report.h"
#include "tools/driver/report/views.h"

namespace koila {

void inspect(const InspectOptions& options) {
  const PlanFile file = read_plan(options.plan);
  const std::int64_t budget = options.budget.empty()
                                  ? file.plan.budget_bytes
                                  : budget_on(file.plan.device, options.budget).bytes;
  const nlohmann::json report = report_of(file.plan, budget);
  if (!options.html.empty()) {
    check_distinct("--html", options.html,
                   {options.plan, options.plan.parent_path() / file.weights});
    AtomicFile page(options.html);
    page.write(html_view(report, curves_of(file.plan, budget)));
    page.commit();
  }
  if (options.json) {
    std::cout << report.dump(1) << '\n';
  } else if (options.html.empty()) {
    std::cout << text_view(report);
  }
}

}  // namespace koila
