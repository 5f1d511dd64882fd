#pragma once

// A command's part in a job that torchrun has started. Without one, it is rank 0 of 1.

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "koila/runner.h"
#include "runtime/distributed/fingerprint.h"
#include "runtime/io/distinct_files.h"
#include "tools/driver/run/rank_options.h"

namespace koila {

/// The files that a command writes, by their options. A path may be empty.
using Outputs = std::vector<std::pair<std::string, std::filesystem::path>>;

class Rank {
 public:
  /// Joins the others and runs `command`. An error on any rank ends it on all.
  static void run(const RankOptions& options, const Outputs& outputs,
                  const std::function<void(const Rank&)>& command);

  [[nodiscard]] Group& group() const { return *group_; }
  /// Rank 0 writes the files and the reports.
  [[nodiscard]] bool leads() const { return group_->rank() == 0; }

  [[nodiscard]] Runner load(const std::filesystem::path& plan, const RunnerOptions& options,
                            bool with_eval) const;
  /// Where this rank's samples start in a batch of `count`, and how many it has. Each stage of a
  /// pipeline has them all.
  [[nodiscard]] std::pair<std::int64_t, std::int64_t> part(const Runner& runner,
                                                           std::int64_t count) const;
  /// Refuses an output that is a file which any rank has opened so far. All ranks call this.
  void protect_inputs() const;
  /// Throws Error on all ranks unless they have the same fingerprint and the same shares.
  void agree_on(Fingerprint fingerprint) const;

 private:
  Rank(std::shared_ptr<Group> group, std::vector<std::int64_t> shares, Outputs outputs);

  std::shared_ptr<Group> group_;
  std::vector<std::int64_t> shares_;
  Outputs outputs_;
  OpenedFiles inputs_;
};

}  // namespace koila
