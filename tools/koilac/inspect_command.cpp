#include "tools/koilac/inspect_command.h"

#include <iostream>
#include <memory>

#include "runtime/io/atomic_file.h"
#include "runtime/io/distinct_files.h"
#include "runtime/plan/plan_file.h"
#include "runtime/support/budget.h"
#include "tools/driver/report/report.h"
#include "tools/driver/report/views.h"

namespace koila {
namespace {

struct InspectOptions {
  std::filesystem::path plan;
  std::filesystem::path html;
  std::string budget;
  bool json = false;
};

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

}  // namespace

void add_inspect_command(CLI::App& app) {
  const auto options = std::make_shared<InspectOptions>();
  CLI::App* command = app.add_subcommand("inspect", "Show where a plan's memory goes");
  command->add_option("plan", options->plan, "A plan that koilac wrote")->required();
  command->add_option("--budget", options->budget, "Show what the plan does in this budget")
      ->check(budget_problem);
  command->add_flag("--json", options->json, "Print the report as JSON");
  command->add_option("--html", options->html, "Write the report as one page");
  command->callback([options] { inspect(*options); });
}

}  // namespace koila
