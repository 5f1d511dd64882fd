#pragma once

// From a program that torch.export has captured in this process to a plan.

#include <map>
#include <string>
#include <vector>

#include "tools/driver/compile/compile.h"

namespace koila {

/// A weight that stays the module's own. The compiler never sees its elements.
struct LentWeight {
  std::string name;  // tied weights have one name
  Type type;
  bool trains = false;
  std::vector<std::int64_t> order;  // the program reads this permutation of it, unless empty
};

struct CapturedInput {
  std::string name;
  Type type;  // in the call that was captured
};

struct Capture {
  std::string model;  // for messages
  Blob archive;       // from torch.export.save, with stand-ins for the weights that are lent
  std::map<std::string, LentWeight> weights;  // by their names in the archive
  std::vector<CapturedInput> inputs;
};

/// Unless the options name a loss, it is the caller's. Throws as `compile` does.
Compilation compile_capture(const Capture& capture, const CompileOptions& options,
                            const Budget& budget);

}  // namespace koila
