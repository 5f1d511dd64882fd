#include "tools/driver/train/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <iomanip>
#include <iostream>
#include <nlohmann/json.hpp>
#include <utility>

#include "runtime/support/bytes_text.h"
#include "runtime/support/system_error.h"

namespace koila {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::string_view kLineStart = R"({"epoch":)";  // keys are written in sorted order
constexpr std::int64_t kBarCells = 16;
constexpr std::chrono::milliseconds kRedrawInterval{100};

/// The length of the log without a line that was cut short, and without its last lines if they
/// lead from the checkpoint's step to no further than the next checkpoint. Lines that do not are
/// from another run, or are all that is left of a later checkpoint.
std::uintmax_t length_to_keep(const fs::path& path, const Resumption& resumed) {
  std::ifstream file(path);
  if (!file) fail_to("read", path);
  std::uintmax_t length = 0;
  std::optional<std::uintmax_t> saved_length;
  for (std::string line; std::getline(file, line);) {
    const bool cut_short = file.eof();
    if (cut_short && kLineStart.starts_with(line.substr(0, kLineStart.size()))) break;
    const Json record = line.starts_with(kLineStart) ? Json::parse(line, nullptr, false) : Json();
    if (!record.contains("event") || !record.contains("step") ||
        !record["step"].is_number_integer()) {
      fail("--log ", path.string(), " holds something other than a training log");
    }
    const auto step = record["step"].get<std::int64_t>();
    const bool ours = record["event"] == "step"
                          ? !resumed.loss || record.value("loss", Json()) == *resumed.loss
                          : saved_length == length;
    length += line.size() + 1;
    if (step == resumed.step && ours) {
      saved_length = length;
    } else if (step <= resumed.step || step > resumed.next_save) {
      saved_length.reset();
    }
  }
  return saved_length.value_or(length);
}

/// Past std::cerr, which lets no control character through.
void draw(const std::string& bar) { std::fputs(("\r" + bar + "\x1b[K").c_str(), stderr); }

std::string fixed(double value, int decimals) {
  return concat(std::fixed, std::setprecision(decimals), value);
}

std::string clock_text(double seconds) {
  const std::int64_t whole = std::llround(seconds);
  return concat(whole / 3600, ":", std::setfill('0'), std::setw(2), whole / 60 % 60, ":",
                std::setw(2), whole % 60);
}

}  // namespace

Log::Log(fs::path path, const std::optional<Resumption>& resumed) : path_(std::move(path)) {
  if (path_.empty()) return;
  lock_.emplace(path_, FileLock::Writes::in_place);
  if (fs::is_regular_file(path_) && !fs::is_empty(path_)) {
    if (!resumed) fail("--log ", path_.string(), " exists. Remove it, or add --resume.");
    fs::resize_file(path_, length_to_keep(path_, *resumed));
  }
  file_.open(path_, std::ios::app);
  if (!file_) fail_to("write", path_);
}

void Log::add_line(const std::string& line) {
  if (path_.empty()) return;
  if (!(file_ << line << '\n' << std::flush)) fail_to("write", path_);
}

void Log::add(const StepReport& report) {
  Json line{{"event", "step"},
            {"step", report.step},
            {"epoch", report.epoch},
            {"samples", report.samples},
            {"loss", report.loss},
            {"gradient_norm", report.gradient_norm},
            {"learning_rate", report.learning_rate},
            {"seconds", report.seconds},
            {"peak_bytes", report.peak_bytes}};
  if (report.loss_scale) {
    line["loss_scale"] = *report.loss_scale;
    line["skipped"] = !std::isfinite(report.gradient_norm);
  }
  add_line(line.dump());
}

void Log::add(const EpochReport& report) {
  Json line{
      {"event", "epoch"}, {"step", report.step}, {"epoch", report.epoch}, {"loss", report.loss}};
  if (const auto& validation = report.validation) {
    line["validation_samples"] = validation->samples;
    line["validation_loss"] = validation->loss;
    if (validation->accuracy) line["validation_accuracy"] = *validation->accuracy;
  }
  add_line(line.dump());
}

Progress::Progress(std::int64_t epochs, std::int64_t steps, std::int64_t budget_bytes)
    : epochs_(epochs), steps_(steps), budget_bytes_(budget_bytes) {}

std::string Progress::speed_and_memory() const {
  const double speed = static_cast<double>(samples_) / seconds_;
  return concat(fixed(speed, speed < 100 ? 1 : 0), " samples/s  ", format_bytes(peak_bytes_),
                " of ", format_bytes(budget_bytes_));
}

void Progress::show(const StepReport& report) {
  ++steps_seen_;
  if (!std::isfinite(report.gradient_norm)) ++skipped_;
  samples_ += report.samples;
  seconds_ += report.seconds;
  peak_bytes_ = report.peak_bytes;

  const auto now = std::chrono::steady_clock::now();
  if (drawn_ && now - *drawn_ < kRedrawInterval) return;
  winsize window{};
  if (::ioctl(STDERR_FILENO, TIOCGWINSZ, &window) != 0) return;  // not a terminal
  drawn_ = now;
  const std::int64_t full = kBarCells * report.step / steps_;
  const double left =
      seconds_ / static_cast<double>(steps_seen_) * static_cast<double>(steps_ - report.step);
  const std::string bar = concat("[", std::string(full, '#'), std::string(kBarCells - full, '.'),
                                 "] ", clock_text(left), "  loss ", fixed(report.loss, 4), "  ",
                                 speed_and_memory(), "  step ", report.step, "/", steps_);
  // A line that wraps could not be drawn over.
  draw(bar.substr(0, window.ws_col > 0 ? window.ws_col - 1 : bar.size()));
}

void Progress::show(const EpochReport& report) {
  clear();
  std::cout << "epoch " << std::setw(static_cast<int>(concat(epochs_).size())) << report.epoch
            << "/" << epochs_ << "  loss " << fixed(report.loss, 4);
  if (const auto& validation = report.validation) {
    std::cout << "  validation " << fixed(validation->loss, 4);
    if (validation->accuracy)
      std::cout << " (" << fixed(*validation->accuracy * 100, 1) << "% right)";
  }
  if (skipped_ > 0) std::cout << "  " << std::exchange(skipped_, 0) << " skipped for overflow";
  std::cout << "  " << speed_and_memory() << '\n' << std::flush;
}

void Progress::clear() {
  if (std::exchange(drawn_, std::nullopt)) draw("");
}

}  // namespace koila
