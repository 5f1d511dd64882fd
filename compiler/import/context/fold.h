#pragma once

// Small tensors, computed while a model is read. Exporters spell sizes as chains of operators on
// such tensors, so an element may be a symbolic size.

#include <optional>
#include <vector>

#include "compiler/ir/builder.h"

namespace koila {

/// Row-major.
using Elements = std::vector<Scalar>;

/// The elements of each of a node's results, or none if they cannot be worked out now. All of its
/// tensors have constant shapes. With `assume`, what has no proof is decided under a guard.
std::optional<std::vector<Elements>> fold(Builder& builder, const Node& node,
                                          const std::vector<const Elements*>& operands,
                                          bool assume);

}  // namespace koila
