#pragma once

#include <memory>

#include "koila/runner.h"

namespace koila {

/// A forward call whose results have one node of autograd's graph behind them.
StepResult forward_in_autograd(const std::shared_ptr<Engine>& engine, const NamedTensors& inputs);

/// Throws Error if a parameter has a hook, which a step outside autograd would pass over.
void refuse_hooks(const NamedTensors& parameters);

}  // namespace koila
