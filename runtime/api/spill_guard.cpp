#include <algorithm>
#include <vector>

#include "koila/spill.h"
#include "runtime/api/engine.h"
#include "runtime/memory/file_allocations.h"

namespace koila {

SpillGuard::SpillGuard(const Runner& runner, int new_copies) {
  const std::vector<at::Tensor> parameters = runner.parameters();
  if (parameters.empty() || !HostBytes(parameters[0].storage()).is_mapped()) return;
  std::vector<std::int64_t> sizes;
  for (const at::Tensor& one : parameters)
    sizes.insert(sizes.end(), std::max(new_copies, 0), static_cast<std::int64_t>(one.nbytes()));
  files_ = std::make_shared<FileAllocations>(spill_folder(runner.engine().plan()), sizes);
}

}  // namespace koila
