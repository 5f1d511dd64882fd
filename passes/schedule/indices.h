#pragma once

#include "passes/schedule/propagate.h"

namespace koila {

/// Ways to split a body again, inside `depth` sweeps: along each dimension of its largest values.
/// An index that runs through windows comes with wide halos and with narrow ones.
std::vector<Splitting> inner_splittings(const Dataflow& flow, int depth);

}  // namespace koila
