#include <CLI/CLI.hpp>
#include <exception>
#include <iostream>

#include "compiler/ir/text.h"
#include "runtime/support/printable.h"
#include "tools/driver/compile/flags.h"
#include "tools/driver/compile/spill_advice.h"
#include "tools/driver/compile/summary.h"
#include "tools/koilac/export_command.h"
#include "tools/koilac/fit_command.h"
#include "tools/koilac/inspect_command.h"
#include "tools/koilac/options.h"
#include "tools/koilac/verify_command.h"

namespace koila {
namespace {

constexpr int kBadInput = 1;
constexpr int kBadUsage = 2;

struct CompileCommand {
  std::filesystem::path model;
  std::filesystem::path plan;
  std::string print_after;
  CompileOptions options;
};

void run(CompileCommand& command) {
  if (command.model.empty()) throw UsageError("name a model, or see --help");
  if (command.plan.empty())
    command.plan = std::filesystem::path(command.model).replace_extension(".plan.json");
  CompileOptions& options = command.options;
  options.observe = [&](std::string_view pass, const Graph& graph) {
    if (pass == command.print_after) std::cout << to_text(graph);
  };
  const Compilation compilation = compile_or_advise(command.model, options);
  write_plan(command.plan, compilation);
  print_summary(std::cout, compilation, command.plan);
}

int run_program(int count, char** arguments) {
  CLI::App app("Compiles a model into a plan that runs inside a memory budget.", "koilac");
  app.set_version_flag("--version", "koilac " KOILA_VERSION);
  CompileCommand command;
  app.add_option("model", command.model, "An ONNX, TorchScript or .pt2 file")->type_name("FILE");
  app.add_option("-o", command.plan, "By default the model's path with the suffix .plan.json")
      ->type_name("PLAN");
  add_compile_options(app, command.options);
  app.add_option("--ranks", command.options.ranks,
                 "Plans for N data-parallel processes, and runs in any number")
      ->type_name("N");
  app.add_option("--stages", command.options.stages,
                 "Cuts the model into a pipeline of N processes, each with its own weights")
      ->type_name("N");
  app.add_option("--print-after", command.print_after, "Prints the IR after this pass")
      ->check(CLI::IsMember(pass_names()));
  app.require_subcommand(0, 1);
  add_inspect_command(app);
  add_verify_command(app);
  add_fit_command(app);
  add_export_command(app);
  try {
    app.parse(count, arguments);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  }
  if (app.get_subcommands().empty()) run(command);
  if (!std::cout.flush()) throw Error("cannot write to standard output");
  return 0;
}

}  // namespace
}  // namespace koila

int main(int count, char** arguments) {
  const koila::PrintableStream out(std::cout);
  const koila::PrintableStream errors(std::cerr);
  try {
    return koila::run_program(count, arguments);
  } catch (const koila::UsageError& error) {
    std::cerr << "koilac: " << error.what() << '\n';
    return koila::kBadUsage;
  } catch (const std::exception& error) {
    std::cerr << "koilac: " << error.what() << '\n';
  }
  return koila::kBadInput;
}
