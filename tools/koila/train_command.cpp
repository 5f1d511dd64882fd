#include "tools/koila/train_command.h"

#include <csignal>
#include <iostream>
#include <memory>
#include <sstream>

#include "tools/driver/command_line.h"
#include "tools/driver/train/train.h"
#include "tools/koila/rank_options.h"

namespace koila {
namespace {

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

}  // namespace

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

}  // namespace koila
