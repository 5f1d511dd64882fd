#pragma once

// A step that the Python package has recorded, as lines of JSON. The first is an object:
//
//   inputs     {variable, name, dtype, dims: [[symbol or "", size], ...], weight, batch}
//   outputs    values, of which the first `gradients` are gradients
//   sizes      integers whose formulas the caller wants, to check later recordings against
//
// Each other line is a node: [operator, source, [[argument, value], ...], results, unpacks, default
// dtype].
//
// A value is null, a boolean, an integer, a string, a list, {"float": hexadecimal} or {"variable":
// n}.

#include <string>
#include <string_view>
#include <vector>

#include "compiler/ir/graph.h"

namespace koila {

struct Recording {
  Graph graph;
  std::vector<std::string> inputs;  // with the weights, in the caller's order
  std::vector<std::string> outputs;
  std::size_t gradients = 0;
  Shape sizes;
};

/// Throws Error, which names the source of a node that cannot be imported.
Recording import_recording(std::string_view json);

}  // namespace koila
