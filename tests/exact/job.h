#pragma once

// Ranks as threads of the test, joined by Gloo over loopback.

#include <functional>
#include <string>
#include <vector>

#include "passes/pipeline.h"
#include "runtime/api/run_plan.h"
#include "runtime/collectives/group.h"
#include "tests/support/scratch_folder.h"

namespace koila {

class Job {
 public:
  explicit Job(int size);

  [[nodiscard]] int size() const { return static_cast<int>(groups_.size()); }

  /// Runs `work` for every rank at once. Returns what each threw, or nothing.
  [[nodiscard]] std::vector<std::string> attempt(const std::function<void(int rank)>& work) const;
  /// The same, where no rank may throw.
  void run(const std::function<void(int rank)>& work) const;

  /// A rank's runner, by way of its plan's JSON.
  [[nodiscard]] Runner runner(const Compiled& compiled, const NamedTensors& weights, int rank,
                              std::int64_t budget) const;

 private:
  ScratchFolder folder_;
  std::vector<std::shared_ptr<Group>> groups_;
};

/// The plan that this rank runs.
const Plan& plan_of(const Compiled& compiled, int rank);

/// What this rank has of tensors that are named as in `koila run`'s files.
NamedTensors share_of(const Plan& plan, NamedTensors tensors,
                      const std::vector<std::int64_t>& shares, int rank);

/// The least budget of a data-parallel rank.
std::int64_t floor_of(const Plan& plan, const std::vector<std::int64_t>& shares, int rank);

/// A random model that holds its loss, or else one to run forward.
struct Problem {
  explicit Problem(Graph model, std::uint32_t seed = 0);
  Graph graph;
  PlanOptions options;
  NamedTensors weights;
  NamedTensors inputs;
  NamedTensors wanted;
};

}  // namespace koila
