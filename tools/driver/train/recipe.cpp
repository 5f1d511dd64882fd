#include "tools/driver/train/recipe.h"

#include <cmath>
#include <iomanip>
#include <numbers>

#include "runtime/support/fail.h"

namespace koila {

std::map<std::string, std::string> fixed_options(const Recipe& recipe) {
  const auto text = [](auto value) { return concat(std::setprecision(15), value); };
  std::map<std::string, std::string> options{{"--batch", text(recipe.batch)},
                                             {"--optimizer", recipe.optimizer},
                                             {"--lr", text(recipe.learning_rate)},
                                             {"--momentum", text(recipe.momentum)},
                                             {"--weight-decay", text(recipe.weight_decay)},
                                             {"--clip-norm", text(recipe.clip_norm)},
                                             {"--schedule", recipe.schedule},
                                             {"--warmup", text(recipe.warmup)},
                                             {"--hold-out", text(recipe.hold_out)},
                                             {"--no-shuffle", recipe.shuffle ? "off" : "on"},
                                             {"--drop-last", recipe.drop_last ? "on" : "off"},
                                             {"--loss-scale", text(recipe.loss_scale)},
                                             {"--growth-interval", text(recipe.growth_interval)},
                                             {"--seed", text(recipe.seed)}};
  // At a constant rate, no step depends on how many follow, so a run can be made longer.
  if (recipe.schedule != "constant") options["--epochs"] = text(recipe.epochs);
  return options;
}

double learning_rate_at(const Recipe& recipe, std::int64_t done, std::int64_t total) {
  const auto share = [](std::int64_t part, std::int64_t whole) {
    return static_cast<double>(part) / static_cast<double>(whole);
  };
  if (done < recipe.warmup) return recipe.learning_rate * share(done + 1, recipe.warmup);
  if (recipe.schedule == "constant") return recipe.learning_rate;
  const double angle = std::numbers::pi * share(done - recipe.warmup, total - recipe.warmup);
  return recipe.learning_rate * (1 + std::cos(angle)) / 2;
}

}  // namespace koila
