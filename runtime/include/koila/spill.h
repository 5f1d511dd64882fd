#pragma once

#include <memory>

#include "koila/runner.h"

namespace koila {

class FileAllocations;

/// Put one around an optimiser's step. If the runner's parameters lie in its spill folder, the
/// large tensors that this thread makes while it lives, such as the optimiser's state, lie there
/// too. Otherwise it does nothing.
class SpillGuard {
 public:
  /// First takes the disk space for so many new tensors like each parameter, such as 2 before
  /// Adam's first step. Throws Error if the disk has none.
  explicit SpillGuard(const Runner& runner, int new_copies = 0);

 private:
  std::shared_ptr<FileAllocations> files_;
};

}  // namespace koila
