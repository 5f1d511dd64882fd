#pragma once

#include "runtime/kernels/grid.h"

namespace koila::gpu {

template <class Work>
struct GridArguments {
  Work work;
  Grid grid;
  Fault* fault = nullptr;
};

}  // namespace koila::gpu
