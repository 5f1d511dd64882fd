#pragma once

// What the ranks settle before a step: that they are about to do the same thing, and who has which
// samples.

#include "koila/types.h"
#include "runtime/collectives/group.h"
#include "runtime/plan/plan.h"

namespace koila {

/// Says what a rank has, as in "the seed 7". Ranks whose lines differ cannot work together.
using Fingerprint = std::vector<std::string>;

/// The same for plans of one model that meet in the same way, whatever budgets they were compiled
/// for.
std::string plan_fingerprint(const Plan& plan);
/// Of all their elements.
std::string digest_of(const NamedTensors& tensors);
/// Each input's shape but for its share, and a digest of those that every rank has whole.
Fingerprint input_fingerprint(const Program& program, const NamedTensors& inputs);

/// This rank's part of each of the plan's batches. Throws Error if an input is missing.
std::vector<std::int64_t> own_shares(const Plan& plan, const Program& program,
                                     const NamedShapes& shapes);

/// The symbols of a data-parallel plan, from each rank's shares.
Bindings bind_shares(const Plan& plan, const std::vector<std::vector<std::int64_t>>& shares,
                     int rank);

/// Returns each rank's numbers. Throws Error on all ranks, naming the first line that differs.
std::vector<std::vector<std::int64_t>> compare_fingerprints(Group& group,
                                                            const Fingerprint& fingerprint,
                                                            std::vector<std::int64_t> numbers);

}  // namespace koila
