#include "tools/koilac/verify_command.h"

#include <cmath>
#include <memory>

#include "tools/driver/command_line.h"
#include "tools/driver/verify/verify.h"
#include "tools/koilac/options.h"

namespace koila {

void add_verify_command(CLI::App& app) {
  const auto options = std::make_shared<VerifyOptions>();
  CLI::App* command =
      app.add_subcommand("verify", "Check that chunked and whole give the same result");
  command->add_option("model", options->model, "As for compiling")->required();
  add_compile_options(*command, options->compile);
  command->add_option("--plan", options->plan,
                      "Check this plan, which was compiled with the same options");
  command
      ->add_option("--whole-budget", options->whole_budget, "Memory for the step that runs whole")
      ->check(is_budget())
      ->capture_default_str();
  command->add_option("--tolerance", options->tolerance,
                      "The largest relative error; by default 0.001, or 0.05 with 16-bit types");
  command->add_flag("--tf32", options->tf32, "As for koila run");
  command->callback([options] {
    const double tolerance = options->tolerance.value_or(0);
    if (!std::isfinite(tolerance) || tolerance < 0)
      throw CLI::ValidationError("--tolerance", "must be a number from 0 up");
    verify_model(*options);
  });
}

}  // namespace koila
