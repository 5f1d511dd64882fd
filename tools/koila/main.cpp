// The command line of koila. The work is in tools/driver.

#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <iostream>
#include <memory>
#include <sstream>

#include "koila/error.h"
#include "tools/driver/command_line.h"
#include "tools/driver/run/run.h"
#include "tools/driver/train/train.h"

namespace koila {
namespace {

constexpr const char* kSourceHelp =
    "A safetensors, .npy, .npz or .pt file, a folder of them, or INPUT=FILE; repeatable";

void add_rank_options(CLI::App& command, RankOptions& options) {
  constexpr std::int64_t kMost = 1'000'000'000;
  constexpr std::int64_t kWeek = std::int64_t{7} * 24 * 3600;
  command.add_option("--shares", options.shares, "Each rank's part of a batch, such as 3,1,0")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(std::int64_t{0}, kMost));
  command.add_option("--timeout", options.timeout, "Seconds that a rank waits for the others")
      ->check(CLI::Range(std::int64_t{1}, kWeek))
      ->capture_default_str();
  command.add_option("--store", options.store,
                     "A new file through which ranks find each other, in place of MASTER_ADDR");
  command.add_flag("--tf32", options.tf32,
                   "On a GPU, round float32 products and convolutions to TF32, which is faster");
}

// Epochs times the steps in one stay far from overflow.
constexpr std::int64_t kMaxCount = 1'000'000'000;

/// CLI::Range lets "nan" through.
CLI::Validator within(double low, double high) {
  return {[=](const std::string& text) {
            double value = 0;
            const bool fits = std::istringstream(text) >> value && value >= low && value <= high;
            std::ostringstream problem;
            if (!fits) problem << "'" << text << "' is not a number from " << low << " to " << high;
            return problem.str();
          },
          ""};
}

void add_recipe_options(CLI::App& command, Recipe& recipe) {
  const auto add = [&](const char* name, auto& value, const char* help,
                       const CLI::Validator& check) {
    command.add_option(name, value, help)->check(check)->capture_default_str();
  };
  add("--batch", recipe.batch, "Samples in a step", within(1, kMaxCount));
  add("--epochs", recipe.epochs, "Passes over the data", within(1, kMaxCount));
  add("--optimizer", recipe.optimizer, "How weights are updated", CLI::IsMember({"adamw", "sgd"}));
  add("--lr", recipe.learning_rate, "The learning rate", within(0, kMaxCount));
  add("--momentum", recipe.momentum, "For sgd", within(0, 1));
  add("--weight-decay", recipe.weight_decay, "Decoupled for adamw, L2 for sgd",
      within(0, kMaxCount));
  add("--clip-norm", recipe.clip_norm, "The gradient's largest norm, or 0", within(0, kMaxCount));
  add("--schedule", recipe.schedule, "Of the learning rate", CLI::IsMember({"constant", "cosine"}));
  add("--warmup", recipe.warmup, "Steps over which the learning rate rises", within(0, kMaxCount));
  add("--hold-out", recipe.hold_out, "The share of the data to validate on", within(0, 1));
  add("--seed", recipe.seed, "For the order, the held-out share and dropout", within(0, 0x1p63));
  add("--loss-scale", recipe.loss_scale, "With float16, the first step's", within(1, 0x1p64));
  add("--growth-interval", recipe.growth_interval,
      "Steps without an overflow after which the loss scale doubles", within(1, kMaxCount));
  command.add_flag_callback(
      "--no-shuffle", [&] { recipe.shuffle = false; }, "Keep the data's order");
  command.add_flag("--drop-last", recipe.drop_last,
                   "Leave out an epoch's last batch if it is short");
}

void add_train_command(CLI::App& app) {
  const auto options = std::make_shared<TrainOptions>();
  CLI::App* command = app.add_subcommand("train", "Train a plan's weights on a data set");
  command->add_option("plan", options->plan, "A plan that holds its loss")->required();
  command->add_option("--data", options->data, kSourceHelp)->required()->allow_extra_args(false);
  command->add_option("--checkpoint", options->checkpoint, "Where the run is saved")->required();
  command->add_flag("--resume", options->resume, "Go on from the checkpoint, if it exists");
  command
      ->add_option("--save-every", options->save_every,
                   "Steps between checkpoints, besides each epoch's")
      ->check(within(1, kMaxCount));
  command->add_option("--log", options->log, "A JSON-lines file, with each step and each epoch");
  command->add_option("--budget", options->budget, "In place of the plan's")->check(is_budget());
  add_recipe_options(*command, options->recipe);
  command->add_option("--validation-data", options->validation_data, "Like --data")
      ->allow_extra_args(false)
      ->excludes("--hold-out");
  add_rank_options(*command, options->ranks);

  command->callback([options] {
    if (options->recipe.momentum > 0 && options->recipe.optimizer != "sgd") {
      throw CLI::ValidationError("--momentum", "needs --optimizer sgd");
    }
    if (const int signal = train(*options); signal != 0) {
      // Ending by the signal, and not by exit(), tells a shell script to stop as well.
      std::cout.flush();
      std::signal(signal, SIG_DFL);
      std::raise(signal);
    }
  });
}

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

/// It compiles a model, so the work is koilac's.
void add_doctor_command(CLI::App& app) {
  app.add_subcommand("doctor", "Print versions and devices, and check a step on each device")
      ->callback([] {
        const auto koilac =
            std::filesystem::read_symlink("/proc/self/exe").replace_filename("koilac");
        execl(koilac.c_str(), "koilac", "doctor", nullptr);
        throw Error("the doctor needs the compiler, and cannot start " + koilac.string());
      });
}

void add_commands(CLI::App& app) {
  app.require_subcommand(1);
  add_run_command(app);
  add_train_command(app);
  add_doctor_command(app);
}

}  // namespace
}  // namespace koila

int main(int count, char** arguments) {
  return koila::run_command_line("koila", "Runs a plan inside a memory budget.", count, arguments,
                                 koila::add_commands);
}
