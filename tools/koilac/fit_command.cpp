#include "tools/koilac/fit_command.h"

#include <memory>

#include "tools/driver/compile/fit.h"
#include "tools/koilac/options.h"

namespace koila {

void add_fit_command(CLI::App& app) {
  const auto options = std::make_shared<FitOptions>();
  CLI::App* command =
      app.add_subcommand("fit", "Find the largest batch or length that fits a budget");
  command->add_option("model", options->model, "As for compiling")->required();
  command->add_option("--maximize", options->dim, "The name of the size")
      ->type_name("DIM")
      ->required();
  command->add_flag("--json", options->json, "Print the answer as JSON");
  add_compile_options(*command, options->compile);
  command->callback([options] { find_fit(*options); });
}

}  // namespace koila
