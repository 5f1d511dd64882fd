#pragma once

#include <string>
#include <vector>

#include "koila/runner.h"

namespace koila {

struct Difference {
  std::string name;
  double error = 0;  // infinite if the tensor is missing, has another shape or holds a NaN
};

/// The relative L2 error of each tensor, the largest first. For integers it is the share of the
/// elements that differ. A gradient is measured against at least a hundredth of the largest
/// gradient's norm, since one that is zero in theory is nothing but rounding.
std::vector<Difference> differences(const NamedTensors& actual, const NamedTensors& expected);

}  // namespace koila
