#pragma once

#include <nlohmann/json.hpp>

#include "koila/runner.h"

namespace koila {

/// Compiles a list of ATen calls, as aten_calls.py writes it, and takes one step for each of the
/// request's runs. The names of a run's tensors, in and out, start with its number and a slash.
NamedTensors run_calls(const nlohmann::json& request, const NamedTensors& tensors);

}  // namespace koila
