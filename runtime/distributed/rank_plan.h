#pragma once

#include <filesystem>

#include "koila/types.h"
#include "runtime/collectives/group.h"
#include "runtime/plan/plan_file.h"

namespace koila {

/// The plan that this rank runs: the one at `path`, or its own stage beside that. Where the group
/// knows who shares this machine, the plan gets this rank's GPU, and `options` this rank's part of
/// a budget that is a share of the host's free memory.
PlanFile read_rank_plan(const std::filesystem::path& path, const Group& group,
                        RunnerOptions& options);

}  // namespace koila
