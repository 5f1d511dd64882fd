#include "tools/driver/train/train.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <optional>
#include <utility>

#include "koila/runner.h"
#include "runtime/api/engine.h"
#include "runtime/execute/binding.h"
#include "runtime/io/atomic_file.h"
#include "runtime/io/file_lock.h"
#include "runtime/plan/ranks.h"
#include "runtime/support/fail.h"
#include "tools/driver/run/rank.h"
#include "tools/driver/train/dataset.h"
#include "tools/driver/train/progress.h"
#include "tools/driver/train/sample_order.h"
#include "tools/driver/train/stop_signal.h"
#include "tools/driver/train/training_state.h"
#include "tools/driver/train/updater.h"
#include "tools/driver/train/validation.h"

namespace koila {
namespace {

namespace fs = std::filesystem;

/// Finds out now, and not after an epoch, that the results have nowhere to go.
void check_checkpoint(const TrainOptions& options) {
  if (!options.resume && fs::is_regular_file(options.checkpoint)) {
    fail(options.checkpoint.string(),
         " exists. Add --resume to go on from it, or name another --checkpoint.");
  }
  const AtomicFile trial(options.checkpoint);
}

Runner load_runner(const TrainOptions& options, const Rank& rank) {
  Runner runner = rank.load(options.plan,
                            {.budget = options.budget,
                             .optimizer = optimizer_to_reserve(options.recipe),
                             .seed = options.recipe.seed},
                            true);
  if (rank.group().total("count parameters", static_cast<double>(runner.parameters().size())) == 0)
    fail(options.plan.string(), " trains nothing. Compile it without --inference.");
  return runner;
}

std::int64_t samples_in_epoch(std::int64_t samples, const Recipe& recipe) {
  if (!recipe.drop_last) return samples;
  if (samples < recipe.batch)
    fail("--drop-last leaves nothing of ", samples, " samples at --batch ", recipe.batch);
  return samples - samples % recipe.batch;
}

[[noreturn]] void refuse_step(const char* what, const StepReport& report) {
  fail("the ", what, " of step ", report.step,
       " is not finite, and the step was not saved. Check the data, or lower --lr.",
       report.loss_scale ? " Float16 ends at 65,504, and bfloat16 does not." : "");
}

class Trainer {
 public:
  Trainer(const TrainOptions& options, const Rank& rank)
      : options_(options),
        rank_(rank),
        recipe_(options.recipe),
        runner_(load_runner(options, rank)),
        data_(options.data, runner_.inputs(), spill_folder(runner_.engine().plan())),
        split_(split_samples(data_.size(), recipe_.hold_out, recipe_.seed)),
        samples_(samples_in_epoch(std::ssize(split_.training), recipe_)),
        steps_per_epoch_((samples_ - 1) / recipe_.batch + 1),
        steps_(steps_per_epoch_ * recipe_.epochs),
        updater_(recipe_, runner_.named_parameters(),
                 stage_of(runner_.engine().plan()) ? &rank.group() : nullptr,
                 spill_folder(runner_.engine().plan())),
        state_{.scaler = {recipe_.loss_scale}} {
    if (!options.validation_data.empty()) {
      validation_data_.emplace(options.validation_data, runner_.inputs(),
                               spill_folder(runner_.engine().plan()));
      split_.held_out = split_samples(validation_data_->size(), 0, 0).training;
    }
    rank.protect_inputs();
    check_last_batch();
    state_.identity = identity_of(recipe_, runner_, data_, rank.group());
    if (options.resume && fs::exists(options.checkpoint)) {
      load_training_state(options.checkpoint, runner_, updater_.state(), data_, state_,
                          rank.group());
      if (rank.leads())
        std::cout << "Resuming after step " << state_.step << " of " << steps_ << ".\n";
    }
    if (rank.group().size() > 1) rank.agree_on(fingerprint());
  }

  int run() {
    const Resumption resumed{state_.step, state_.last_loss,
                             ((state_.step / steps_per_epoch_) + 1) * steps_per_epoch_};
    Log log(rank_.leads() ? options_.log : fs::path(),
            options_.resume ? std::optional(resumed) : std::nullopt);
    Progress progress(recipe_.epochs, steps_, runner_.budget().bytes());
    const StopSignal stop;
    Samples order;
    while (state_.step < steps_) {
      const std::int64_t epoch = state_.step / steps_per_epoch_;
      const std::int64_t first = state_.step % steps_per_epoch_ * recipe_.batch;
      if (first == 0 || order.empty()) order = epoch_order(split_.training, recipe_, epoch);
      const std::int64_t count = std::min(recipe_.batch, std::ssize(order) - first);
      const StepReport report = step(std::span(order).subspan(first, count), epoch + 1);
      log.add(report);
      if (rank_.leads()) progress.show(report);

      const bool epoch_done = state_.step % steps_per_epoch_ == 0;
      if (epoch_done) {
        const EpochReport summary = finish_epoch(epoch + 1);
        log.add(summary);
        if (rank_.leads()) progress.show(summary);
      }
      // Ranks hear of a signal at different times, and must stop after the same step.
      const auto signal = static_cast<int>(
          std::ranges::max(rank_.group().meet("go on training", 0, stop.received())));
      if (epoch_done || signal != 0 ||
          (options_.save_every > 0 && state_.step % options_.save_every == 0)) {
        save();
      }
      if (signal != 0 && state_.step < steps_) {
        progress.clear();
        if (rank_.leads())
          std::cerr << "Stopped and saved after step " << state_.step << " of " << steps_
                    << ". Add --resume to go on.\n";
        return signal;
      }
    }
    return 0;
  }

 private:
  [[nodiscard]] Fingerprint fingerprint() const {
    Fingerprint fingerprint{
        concat("done ", state_.step, " of ", steps_, " steps"),
        concat("the loss scale ", state_.scaler.scale),
        concat("--save-every ", options_.save_every),
        "--validation-data " + (validation_data_ ? validation_data_->fingerprint() : "")};
    for (const auto& [option, value] : state_.identity.options)
      fingerprint.push_back(concat(option, " ", value));
    return fingerprint;
  }

  /// As if one rank had all of it, since the guards are about the whole batch.
  void check_batch(std::int64_t samples) const {
    const Plan& plan = runner_.engine().plan();
    const NamedShapes shapes = data_.shapes(samples);
    bind_inputs(plan.main, shapes, bind_shares(plan, {own_shares(plan, plan.main, shapes)}, 0));
  }

  /// BatchNorm, for one, takes no batch of one. That must not come out after a whole epoch.
  void check_last_batch() const {
    const std::int64_t last = samples_ % recipe_.batch;
    if (last == 0 || steps_per_epoch_ == 1) return;
    check_batch(recipe_.batch);
    try {
      check_batch(last);
    } catch (const Error& error) {
      fail("an epoch would end in a batch of ", last, ", which the plan does not take. Add ",
           "--drop-last, or change --batch. The cause: ", error.what());
    }
  }

  void save() {
    save_training_state(options_.checkpoint, runner_, updater_.state(), state_, rank_.group());
  }

  StepReport step(std::span<const std::int64_t> rows, std::int64_t epoch) {
    const auto start = std::chrono::steady_clock::now();
    StepReport report{.step = state_.step + 1,
                      .epoch = epoch,
                      .samples = std::ssize(rows),
                      .learning_rate = learning_rate_at(recipe_, state_.step, steps_)};
    const auto [first, length] = rank_.part(runner_, report.samples);
    LossScaler& scaler = state_.scaler;
    if (runner_.scales_loss()) runner_.set_loss_scale(report.loss_scale = scaler.scale);
    rows = rows.subspan(first, length);
    report.loss = data_.step(runner_, data_.batch(rows), rows).loss.item<double>();
    if (!std::isfinite(report.loss)) refuse_step("loss", report);
    // Every rank gets the same norm, so all skip the same steps.
    report.gradient_norm =
        updater_.update(report.step - scaler.skipped_steps, report.learning_rate);
    runner_.zero_grad();
    const bool overflowed = !std::isfinite(report.gradient_norm);
    if (report.loss_scale) {
      scaler.update(overflowed, recipe_.growth_interval);
    } else if (overflowed) {
      refuse_step("gradient", report);
    }
    state_.last_loss = report.loss;
    state_.step = report.step;
    state_.epoch_loss += report.loss * static_cast<double>(report.samples);
    report.seconds =
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    report.peak_bytes = runner_.budget().peak_bytes();
    return report;
  }

  EpochReport finish_epoch(std::int64_t epoch) {
    const auto samples = static_cast<double>(samples_);
    EpochReport report{state_.step, epoch, std::exchange(state_.epoch_loss, 0) / samples};
    if (split_.held_out.empty()) return report;
    // Bad validation data must not cost the epoch. Ranks cannot save together once one has failed.
    const bool alone = rank_.group().size() == 1;
    if (!alone) save();
    try {
      report.validation = validate(runner_, validation_data_ ? *validation_data_ : data_,
                                   split_.held_out, recipe_.batch, rank_);
    } catch (const Error& error) {
      if (alone) save();
      fail("epoch ", epoch, " is saved, but its validation failed: ", error.what());
    }
    return report;
  }

  const TrainOptions& options_;
  const Rank& rank_;
  const Recipe& recipe_;
  Runner runner_;
  Dataset data_;
  std::optional<Dataset> validation_data_;
  DataSplit split_;       // held_out has the rows of validation_data_, if there is one
  std::int64_t samples_;  // in an epoch
  std::int64_t steps_per_epoch_;
  std::int64_t steps_;
  Updater updater_;
  TrainingState state_;
};

}  // namespace

int train(const TrainOptions& options) {
  int signal = 0;
  const Outputs outputs{{"--checkpoint", options.checkpoint}, {"--log", options.log}};
  Rank::run(options.ranks, outputs, [&](const Rank& rank) {
    std::optional<FileLock> lock;
    if (rank.leads()) {
      lock.emplace(options.checkpoint, FileLock::Writes::replacing);
      check_checkpoint(options);
    }
    signal = Trainer(options, rank).run();
  });
  return signal;
}

}  // namespace koila
