#include <memory>

#include "tools/driver/calibrate/calibrate.h"
#include "tools/driver/command_line.h"
#include "tools/driver/compile/compile_command.h"
#include "tools/koilac/export_command.h"
#include "tools/koilac/fit_command.h"
#include "tools/koilac/inspect_command.h"
#include "tools/koilac/options.h"
#include "tools/koilac/verify_command.h"

namespace koila {
namespace {

void add_commands(CLI::App& app) {
  const auto command = std::make_shared<CompileCommand>();
  app.add_option("model", command->model, "An ONNX, TorchScript or .pt2 file")->type_name("FILE");
  app.add_option("-o", command->plan, "By default the model's path with the suffix .plan.json")
      ->type_name("PLAN");
  add_compile_options(app, command->options);
  app.add_option("--ranks", command->options.ranks,
                 "Plans for N data-parallel processes, and runs in any number")
      ->type_name("N");
  app.add_option("--stages", command->options.stages,
                 "Cuts the model into a pipeline of N processes, each with its own weights")
      ->type_name("N");
  app.add_option("--print-after", command->print_after, "Prints the IR after this pass")
      ->check(CLI::IsMember(printable_passes()));
  app.require_subcommand(0, 1);
  add_inspect_command(app);
  add_verify_command(app);
  add_fit_command(app);
  add_export_command(app);
  app.callback([&app, command] {
    if (app.get_subcommands().empty()) run(*command, calibrate_for);
  });
}

}  // namespace
}  // namespace koila

int main(int count, char** arguments) {
  return koila::run_command_line("koilac",
                                 "Compiles a model into a plan that runs inside a memory budget.",
                                 count, arguments, koila::add_commands);
}
