#pragma once

#include <exception>
#include <memory>

#include "koila/runner.h"

namespace koila {

/// Throws another exception in place of one of Koila's, for a caller in another language.
using Rethrow = void (*)(std::exception_ptr error);

/// A forward call whose results have one node of autograd's graph behind them.
StepResult forward_in_autograd(const std::shared_ptr<Engine>& engine, const NamedTensors& inputs,
                               Rethrow from_backward = std::rethrow_exception);

/// Throws Error if a parameter has a hook, which a step outside autograd would pass over.
void refuse_hooks(const NamedTensors& parameters);

}  // namespace koila
