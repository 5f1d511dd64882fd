#pragma once

#include "koila/runner.h"
#include "runtime/plan/output_size.h"
#include "runtime/support/fail.h"

namespace koila {

/// Narrows each output whose size depends on the data, and removes the outputs that gave the sizes.
inline StepResult trim_outputs(StepResult result) {
  for (auto& [name, output] : result.outputs) {
    for (std::int64_t dim = 0; dim < output.dim(); ++dim) {
      const auto size = result.outputs.extract(size_output(name, dim));
      if (!size) continue;
      const std::int64_t length = size.mapped().numel() == 1 ? size.mapped().item().toLong() : -1;
      if (length < 0 || length > output.size(dim)) fail("the plan gives '", name, "' a bad size");
      output = output.narrow(dim, 0, length);
    }
  }
  return result;
}

}  // namespace koila
