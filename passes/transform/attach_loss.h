#pragma once

#include "compiler/ir/graph.h"

namespace koila {

/// For each input of a separately exported loss, the model's output that feeds it, if any: the
/// output of the same name, or where no name matches, the first output for the first input.
std::map<std::string, ValueId> loss_connections(const Graph& model, const Graph& loss);

/// Appends the loss to the model. Its other inputs become the model's, its output is called "loss",
/// and its weights keep their names behind "loss.", and are frozen.
Graph attach_loss(Graph model, const Graph& loss);

}  // namespace koila
