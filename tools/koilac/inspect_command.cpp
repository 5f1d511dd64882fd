#include "tools/koilac/inspect_command.h"

#include <memory>

#include "tools/driver/command_line.h"
#include "tools/driver/report/inspect.h"

namespace koila {

void add_inspect_command(CLI::App& app) {
  const auto options = std::make_shared<InspectOptions>();
  CLI::App* command = app.add_subcommand("inspect", "Show where a plan's memory goes");
  command->add_option("plan", options->plan, "A plan that koilac wrote")->required();
  command->add_option("--budget", options->budget, "Show what the plan does in this budget")
      ->check(is_budget());
  command->add_flag("--json", options->json, "Print the report as JSON");
  command->add_option("--html", options->html, "Write the report as one page");
  command->callback([options] { inspect(*options); });
}

}  // namespace koila
