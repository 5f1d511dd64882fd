#pragma once

#include <functional>
#include <set>
#include <vector>

#include "passes/partition/assignment.h"

namespace koila {

/// Divides the schedules of one step among the stages of a pipeline.
class Partition {
 public:
  Partition(const Graph& step, Assignment assignment);

  /// Turns one stage's part of a sweep's body into the graph that runs in its place.
  using BodyPlanner = std::function<Graph(Graph body)>;

  /// A graph for each stage, from a scheduled one whose sweeps do not nest. A value goes from the
  /// stage that makes it straight to each stage that reads it, and inside a sweep chunk by chunk.
  /// A stage's leaves are the same for every schedule: all inputs, the loss, its own weights with
  /// their gradients, and the outputs that it makes.
  [[nodiscard]] std::vector<Graph> divide(const Graph& scheduled,
                                          const BodyPlanner& plan_body = {}) const;

 private:
  Assignment assignment_;
  std::vector<int> homes_;              // by leaf: the stage that has it, or kEverywhere
  std::vector<std::set<int>> holders_;  // by leaf: the stages that list it
};

}  // namespace koila
