#include "tools/driver/run/run.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>
#include <vector>

#include "runtime/api/engine.h"
#include "runtime/api/run_plan.h"
#include "runtime/distributed/write_together.h"
#include "runtime/execute/profile.h"
#include "runtime/execute/tensor_file.h"
#include "runtime/kernels/tensor_types.h"
#include "runtime/plan/ranks.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"
#include "tools/driver/calibrate/calibrate.h"
#include "tools/driver/data/column.h"
#include "tools/driver/data/data_files.h"
#include "tools/driver/run/rank.h"

namespace koila {
namespace {

constexpr std::size_t kProfileRows = 30;

struct RankFigures {
  std::int64_t budget_bytes = 0;
  std::int64_t peak_bytes = 0;
  std::int64_t planned_peak_bytes = 0;
  std::int64_t chunks = 0;
  std::int64_t sent_bytes = 0;  // in the last step
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(RankFigures, budget_bytes, peak_bytes,
                                                  planned_peak_bytes, chunks, sent_bytes)

/// Of the plan's inputs and its outputs' gradients, those that the files have.
std::vector<Column> columns_in(DataFiles& files, const Runner& runner,
                               const std::filesystem::path& folder) {
  std::vector<InputInfo> wanted = runner.inputs();
  for (const Buffer& buffer : runner.engine().plan().main.buffers) {
    if (buffer.role != Role::output_gradient) continue;
    wanted.push_back({"grad/" + buffer.name, scalar_type_of(buffer.dtype)});
    for (const Size& size : buffer.shape)
      wanted.back().shape.push_back(size.constant().value_or(-1));
  }
  files.name_arrays(wanted);
  ScratchFile scratch(folder);
  std::vector<Column> columns;
  for (const InputInfo& input : wanted) {
    std::vector<Shard> shards = files.shards(input.name, scratch);
    if (shards.empty()) continue;
    const Column& column = columns.emplace_back(input, std::move(shards));
    // Inputs of different lengths, such as queries and a corpus, need not be divided alike.
    for (const Column& other : columns) {
      if (other.per_sample() && column.per_sample() && other.shape()[0] == column.shape()[0])
        check_paired(other, column);
    }
  }
  return columns;
}

NamedTensors own_part(NamedTensors inputs, const Runner& runner, const Rank& rank) {
  for (const Buffer& buffer : runner.engine().plan().main.buffers) {
    const auto shared = shared_axis(buffer);
    const auto found = inputs.find(buffer.name);
    if (buffer.role != Role::input || !shared || found == inputs.end()) continue;
    const auto axis = static_cast<std::int64_t>(shared->axis);
    if (axis >= found->second.dim()) continue;  // the step says what is wrong with it
    const auto [first, length] = rank.part(runner, found->second.size(axis));
    found->second = found->second.narrow(axis, first, length);
  }
  return inputs;
}

/// Of the results of which each rank has a share.
std::map<std::string, std::size_t> shared_axes(const Runner& runner) {
  std::map<std::string, std::size_t> axes;
  for (const Buffer& buffer : runner.engine().plan().main.buffers) {
    const auto shared = buffer.role == Role::input ? std::nullopt : shared_axis(buffer);
    if (shared)
      axes[(buffer.role == Role::output ? "output/" : "grad/") + buffer.name] = shared->axis;
  }
  return axes;
}

void print_json(const RunReport& report, const std::vector<double>& seconds,
                const MemoryBudget& budget, const std::vector<RankFigures>& ranks) {
  nlohmann::json object{{"step_seconds", seconds},
                        {"peak_bytes", report.peak_bytes},
                        {"planned_peak_bytes", report.planned_peak_bytes},
                        {"budget_bytes", budget.bytes()},
                        {"chunks", report.chunks},
                        {"restarts", report.restarts},
                        {"threads", at::get_num_threads()}};
  if (ranks.size() > 1) object["ranks"] = ranks;
  std::cout << object.dump() << '\n';
}

void print_summary(const RunReport& report, const std::vector<double>& seconds,
                   const MemoryBudget& budget, const std::vector<RankFigures>& ranks) {
  if (const auto loss = report.tensors.find("loss"); loss != report.tensors.end()) {
    std::cout << "loss    " << loss->second.item<double>() << '\n';
  }
  std::cout << "budget  " << format_bytes(budget.bytes()) << ", " << budget.origin() << '\n'
            << "peak    " << format_bytes(report.peak_bytes) << " (planned "
            << format_bytes(report.planned_peak_bytes) << ")\n"
            << "chunks  " << report.chunks << '\n'
            << "step    " << std::ranges::min(seconds) << " s"
            << (seconds.size() > 1 ? ", the best of " + std::to_string(seconds.size()) : "")
            << '\n';
  if (report.restarts > 0) {
    std::cout << "restarts after a failed allocation: " << report.restarts << '\n';
  }
  for (std::size_t i = 0; ranks.size() > 1 && i < ranks.size(); ++i) {
    std::cout << "rank " << i << "  peak " << format_bytes(ranks[i].peak_bytes) << " of "
              << format_bytes(ranks[i].budget_bytes) << ", " << ranks[i].chunks << " chunks, sends "
              << format_bytes(ranks[i].sent_bytes) << '\n';
  }
}

/// Beside --out, unless that is a device, or on another rank's machine.
std::filesystem::path stream_folder(const std::filesystem::path& path,
                                    const std::optional<AtomicFile>& out) {
  if (out && !out->folder().empty()) return out->folder();
  std::error_code unknown;
  std::filesystem::path folder = std::filesystem::absolute(path).parent_path();
  const bool usable = !out && std::filesystem::is_directory(folder, unknown) &&
                      !std::filesystem::is_other(path, unknown);
  return usable ? folder : std::filesystem::temp_directory_path();
}

void run_rank(const RunCommand& command, const Rank& rank) {
  // A path that cannot be written fails here, and not after the work.
  std::optional<AtomicFile> out;
  if (rank.leads()) out.emplace(command.out);
  std::optional<AtomicFile> trace;
  if (rank.leads() && !command.trace.empty()) trace.emplace(command.trace);

  // First, so that a budget of "auto" leaves room for their mappings.
  DataFiles files(command.inputs, DataFiles::Use::whole);
  Runner runner = rank.load(command.plan, {.budget = command.budget, .seed = command.seed}, false);
  rank.protect_inputs();
  const std::filesystem::path folder = stream_folder(command.out, out);
  runner.engine().stream_outputs_to(folder);
  const std::vector<Column> columns = columns_in(files, runner, folder);
  NamedTensors batch;
  // The step needs only the names of the others, to tell of one that is misspelt.
  for (const std::string& name : files.names()) batch[name] = at::empty({0});
  for (const Column& column : columns) batch[column.name()] = column.whole(folder);
  const NamedTensors inputs = own_part(batch, runner, rank);
  Group& group = rank.group();
  if (group.size() > 1) {
    rank.agree_on(
        {concat("--steps ", command.steps), "--inputs with the digest " + files.checksum()});
  }

  Profile profile;
  RunReport report;
  std::vector<double> seconds;
  std::int64_t restarts = 0;
  std::int64_t sent_before = 0;
  for (int i = 0; i < command.steps; ++i) {
    report = {};  // or this step would start with the last one's results still held
    sent_before = group.sent_bytes();
    const auto start = std::chrono::steady_clock::now();
    try {
      report = run_step(runner, inputs, command.profile || trace ? &profile : nullptr);
    } catch (const IndexError& error) {
      fail_with_rows(error, columns, batch, {});
    }
    seconds.push_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    restarts += report.restarts;
  }
  report.restarts = restarts;

  const std::vector<RankFigures> own{{runner.budget().bytes(), report.peak_bytes,
                                      report.planned_peak_bytes, report.chunks,
                                      group.sent_bytes() - sent_before}};
  std::vector<RankFigures> ranks;
  for (const std::vector<RankFigures>& one : group.gather("report", own))
    ranks.push_back(one.at(0));

  write_together(group, out ? &*out : nullptr, {.tensors = report.tensors}, shared_axes(runner));
  if (!out) return;
  if (trace) {
    trace->write(profile_trace(profile));
    trace->commit();
  }
  out->commit();

  (command.json ? print_json : print_summary)(report, seconds, runner.budget(), ranks);
  if (command.profile) {
    const CostModel rates = calibrate(profile.setting.value().machine);
    (command.json ? std::cerr : std::cout) << profile_table(profile, rates, kProfileRows);
  }
}

}  // namespace

void run(const RunCommand& command) {
  Rank::run(command.ranks, {{"--out", command.out}, {"--trace", command.trace}},
            [&](const Rank& rank) { run_rank(command, rank); });
}

}  // namespace koila
