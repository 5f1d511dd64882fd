#pragma once

#include <filesystem>
#include <string>
#include <string_view>

#include "runtime/plan/plan.h"

namespace koila {

struct PlanFile {
  Plan plan;
  std::string weights;           // the name of the safetensors file beside the plan
  std::string weights_checksum;  // of that file; older plans have none
};

std::string to_json(const PlanFile& file);

/// Checks the structure too: ids, ranks, nesting and symbols. Throws Error.
PlanFile plan_from_json(std::string_view text);

/// Errors name the file.
PlanFile read_plan(const std::filesystem::path& path);

}  // namespace koila
