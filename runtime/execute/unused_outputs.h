#pragma once

#include "runtime/execute/execution.h"

namespace koila {

/// Adds the flags that tell the program which outputs have no gradient, if it takes them.
NamedTensors with_unused_flags(const Entry& entry, NamedTensors output_gradients);

/// Makes undefined each gradient that none of these reaches, as autograd leaves it.
void drop_unreached(const Entry& entry, const NamedTensors& output_gradients,
                    StepGradients& gradients);

}  // namespace koila
