#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "runtime/distributed/fingerprint.h"
#include "runtime/distributed/microbatch_tuner.h"
#include "runtime/execute/execution.h"

namespace koila {

/// A runner's part in a step that several ranks take together. The step is one transaction: if it
/// fails on one rank it fails on all, and if one runs out of memory, all start again.
class StepCoordinator {
 public:
  /// Throws Error unless a plan can run as this rank of the group.
  static void check(const Plan& plan, const Group& group);

  StepCoordinator(const Plan& plan, const Weights& weights, BudgetState& budget,
                  std::shared_ptr<Group> group);

  [[nodiscard]] Group& group() const { return *group_; }

  /// Calls `run` for each try, with the sizes that the inputs alone do not give. Returns how often
  /// it started again.
  std::int64_t step(Entry& entry, const NamedTensors& inputs, const RandomState& random,
                    const std::function<void(const Bindings& known)>& run);
  /// Those sizes, if every rank had inputs of these shapes.
  [[nodiscard]] Bindings even_sizes(const Entry& entry, const NamedShapes& shapes) const;

  /// `run` calls these in turn: before it queues for the budget, in the place of
  /// ScheduleCache::choose, and when nothing more can fail.
  void prepare(const Request& request);
  Fitting choose(const Request& request, std::int64_t room, std::int64_t limit);
  void await_commit();

 private:
  struct Try {
    ScheduleCache::Key key;
    Fitting fitting;
  };

  Bindings begin(const Entry& entry, const NamedTensors& inputs, const RandomState& random);
  /// Null in a data-parallel plan, where each rank chooses for itself.
  MicrobatchTuner* tuner_of(Entry& entry);

  const Plan* plan_;
  const Weights* weights_;
  BudgetState* budget_;
  std::shared_ptr<Group> group_;
  std::string plan_fingerprint_;
  bool weights_compared_ = false;
  std::mutex mutex_;
  std::map<const Entry*, MicrobatchTuner> tuners_;
  MicrobatchTuner::Microbatching microbatching_;
  std::optional<Try> try_;
};

}  // namespace koila
