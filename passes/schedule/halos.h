#pragma once

// How far the nodes of a sweep work beyond its chunk. All of it is counted in Splitting::grain.

#include <unordered_map>

#include "passes/schedule/propagate.h"

namespace koila {

/// The window factor that a node is split along, or null.
const Factor* window_factor(const Dataflow& flow, const Splitting& splitting, NodeIndex n);

/// The least grain in which each window can count its own steps.
std::int64_t grain_of(const Dataflow& flow, const Splitting& splitting);

/// How many equal pieces, each a whole number of grains, one step of this part falls into.
std::int64_t pieces_of(const Part& part, std::int64_t grain);

Halo rounded_up(const Halo& halo, std::int64_t unit);
Halo operator+(const Halo& a, const Halo& b);

/// What a split node reads of an operand, beyond the chunk that it makes.
Halo operand_halo(const Dataflow& flow, const Splitting& splitting, NodeIndex n, std::size_t i);

/// A halo of a local operand is whole elements, in its views and its producer, if it is a multiple
/// of this.
std::int64_t halo_unit(const Dataflow& flow, const Splitting& splitting, NodeIndex n,
                       std::size_t i);

/// Each node makes as much beyond its chunk as its readers in the sweep need. Reductions and stores
/// have no such readers, so they see only what the chunk owns. Nodes without a halo are left out.
std::unordered_map<NodeIndex, Halo> halos_of(const Splitting& splitting,
                                             const std::vector<NodeIndex>& sweep);

/// Halos add up along a chain of windows. This makes a window wait for the next sweep where they
/// would come to more than `limit`, and says whether any did.
bool limit_halos(Splitting& splitting, std::int64_t limit);

}  // namespace koila
