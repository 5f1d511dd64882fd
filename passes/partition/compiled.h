#pragma once

#include <string>
#include <vector>

#include "compiler/ir/graph.h"

namespace koila {

struct Weight {
  std::string name;
  Type type;
  Blob data;
};

struct Compiled {
  Plan plan;
  std::vector<Weight> weights;
  std::vector<Compiled> later_stages;  // of a pipeline, whose first stage this is
};

}  // namespace koila
