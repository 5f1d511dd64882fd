#include <memory>

#include "tools/driver/command_line.h"
#include "tools/driver/run/run.h"
#include "tools/koila/rank_options.h"
#include "tools/koila/train_command.h"

namespace koila {
namespace {

constexpr int kMaxSteps = 10'000'000;

void add_run_command(CLI::App& app) {
  const auto command = std::make_shared<RunCommand>();
  CLI::App& run = *app.add_subcommand("run", "Run steps on one batch, updating no parameter");
  run.add_option("plan", command->plan, "A plan that koilac wrote")->required();
  run.add_option("--inputs", command->inputs, kSourceHelp)->required()->allow_extra_args(false);
  run.add_option("--out", command->out, "The safetensors file for the loss, gradients and outputs")
      ->required();
  run.add_option("--steps", command->steps, "How often to run the batch")
      ->check(CLI::Range(1, kMaxSteps))
      ->capture_default_str();
  run.add_option("--seed", command->seed, "For dropout")->capture_default_str();
  run.add_option("--budget", command->budget,
                 "auto, a percentage or a size, in place of the plan's")
      ->check(is_budget());
  run.add_flag("--json", command->json, "Print the report as one JSON object");
  run.add_flag(
      "--profile", command->profile,
      "Print the last step's time and memory by operator and node (to stderr with --json)");
  run.add_option("--trace", command->trace, "Write the last step's calls to a file for Perfetto");
  add_rank_options(run, command->ranks);
  run.callback([command] { koila::run(*command); });
}

void add_commands(CLI::App& app) {
  app.require_subcommand(1);
  add_run_command(app);
  add_train_command(app);
}

}  // namespace
}  // namespace koila

int main(int count, char** arguments) {
  return koila::run_command_line("koila", "Runs a plan inside a memory budget.", count, arguments,
                                 koila::add_commands);
}
