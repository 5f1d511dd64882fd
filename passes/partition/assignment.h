#pragma once

// Which stage of a pipeline runs what. A *unit* is one node of the model with all that passes made
// of it, its gradient too, and it is known by its source. Any assignment gives the right result,
// since whatever crosses stages is sent: this only decides how much memory and time that takes.

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "compiler/ir/graph.h"
#include "runtime/plan/machine.h"

namespace koila {

struct Assignment {
  int stages = 1;
  std::map<std::string, int, std::less<>> units;
  std::map<std::string, int, std::less<>> weights;  // parameters and state, each on one stage

  [[nodiscard]] std::optional<int> stage_of(const Node& node) const;
  bool operator==(const Assignment&) const = default;
};

/// Makes units of a model as it was imported: a source that is empty, or comes again later, gets a
/// number.
Graph number_sources(Graph model);

/// Cuts the units into runs, in the order of the forward pass. One that reads an earlier weight
/// again goes back to that weight's stage with what follows from it, so a tied weight exists once.
/// The runs take equal time as far as their memory stays inside `budget`. With no budget, or none
/// that they can keep, they take equal memory.
Assignment assign(const Graph& step, int stages, Optimizer optimizer, const Machine& machine,
                  std::optional<std::int64_t> budget);

/// For another graph on the same weights.
Assignment assign_like(const Graph& graph, const Assignment& other);

}  // namespace koila
