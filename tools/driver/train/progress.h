#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>
#include <string>

#include "runtime/io/file_lock.h"

namespace koila {

struct StepReport {
  std::int64_t step = 0;   // from 1
  std::int64_t epoch = 0;  // from 1
  std::int64_t samples = 0;
  double loss = 0;
  double gradient_norm = 0;          // not finite in a step that was skipped
  std::optional<double> loss_scale;  // in a plan with float16
  double learning_rate = 0;
  double seconds = 0;
  std::int64_t peak_bytes = 0;
};

struct Validation {
  std::int64_t samples = 0;
  double loss = 0;
  std::optional<double> accuracy;
};

struct EpochReport {
  std::int64_t step = 0;
  std::int64_t epoch = 0;
  double loss = 0;
  std::optional<Validation> validation;
};

/// Where a resumed run stands. With no checkpoint, that is at step 0.
struct Resumption {
  std::int64_t step = 0;
  std::optional<double> loss;  // of that step, if the checkpoint has it
  std::int64_t next_save = 0;  // the latest step after which the next checkpoint is due
};

/// The JSON-lines log, which no other run can have at the same time. With an empty path it writes
/// nothing.
class Log {
 public:
  /// A new run refuses a log that has lines. A resumed run drops only those that it wrote itself
  /// and did not live to save, which it will write again.
  Log(std::filesystem::path path, const std::optional<Resumption>& resumed);
  void add(const StepReport& report);
  void add(const EpochReport& report);

 private:
  void add_line(const std::string& line);

  std::filesystem::path path_;
  std::optional<FileLock> lock_;
  std::ofstream file_;
};

/// A line for each epoch on standard output, and a bar on standard error if that is a terminal.
class Progress {
 public:
  Progress(std::int64_t epochs, std::int64_t steps, std::int64_t budget_bytes);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { clear(); }

  void show(const StepReport& report);
  void show(const EpochReport& report);
  void clear();

 private:
  [[nodiscard]] std::string speed_and_memory() const;

  std::int64_t epochs_;
  std::int64_t steps_;
  std::int64_t budget_bytes_;
  // Since this process began to train.
  std::int64_t steps_seen_ = 0;
  std::int64_t skipped_ = 0;  // and since the last epoch's line
  std::int64_t samples_ = 0;
  double seconds_ = 0;
  std::int64_t peak_bytes_ = 0;
  std::optional<std::chrono::steady_clock::time_point> drawn_;  // when the bar on screen was
};

}  // namespace koila
