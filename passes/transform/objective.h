#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "compiler/ir/graph.h"

namespace koila {

enum class Loss : std::uint8_t { cross_entropy, mse, l1, bce };

struct LossTerm {
  std::string output;
  double weight = 1;
};

/// What a step computes and returns, as the user asks for it.
struct Objective {
  bool inference = false;
  std::optional<Loss> loss;            // --loss
  std::optional<Type> target;          // the type of its `target`, if an example has one
  std::vector<LossTerm> loss_outputs;  // --loss-output
  std::vector<std::string> outputs;    // --output
  std::vector<std::string> grad_inputs;
  std::vector<std::string> freeze;  // globs
  std::vector<std::string> train;
  bool guess_loss = true;              // where none is named; else the loss is the caller's
  std::vector<std::string> gradients;  // outputs that a recorded backward part has made
};

/// The name of the loss among a graph's outputs, from choose_outputs on. No model can use it.
inline constexpr std::string_view kLossOutput = "$loss";

/// Leaves as outputs only what a step returns, with the loss, if the graph holds one, as
/// kLossOutput. Throws Error where the choice would be a guess.
Graph choose_outputs(Graph graph, const Objective& objective);

/// The parameters and inputs to differentiate by. Throws Error for a name or glob without a match.
std::vector<ValueId> choose_variables(const Graph& graph, const Objective& objective);

}  // namespace koila
