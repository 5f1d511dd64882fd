#include "runtime/execute/unused_outputs.h"

#include <ATen/ops/empty.h>

#include <algorithm>

#include "runtime/plan/unused_outputs.h"
#include "runtime/support/fail.h"

namespace koila {
namespace {

bool is_used(const NamedTensors& output_gradients, const std::string& output) {
  const auto found = output_gradients.find(output);
  return found != output_gradients.end() && found->second.defined();
}

}  // namespace

NamedTensors with_unused_flags(const Entry& entry, NamedTensors output_gradients) {
  std::vector<BufferId> ids = entry.ids(Role::output_gradient);
  if (ids.size() < 2) return output_gradients;
  if (entry.buffer(ids.back()).name != kUnusedOutputs) {
    for (const BufferId id : ids) {
      if (is_used(output_gradients, entry.buffer(id).name)) continue;
      fail("the output '", entry.buffer(id).name, "' has no gradient, and this plan does not say ",
           "what depends on it. Compile the plan again");
    }
    return output_gradients;
  }
  ids.pop_back();
  const at::Tensor flags = at::empty({std::ssize(ids)}, at::kBool);
  std::ranges::transform(ids, flags.mutable_data_ptr<bool>(), [&](BufferId id) {
    return !is_used(output_gradients, entry.buffer(id).name);
  });
  output_gradients[std::string(kUnusedOutputs)] = flags;
  return output_gradients;
}

void drop_unreached(const Entry& entry, const NamedTensors& output_gradients,
                    StepGradients& gradients) {
  const auto used = [&](const std::string& output) { return is_used(output_gradients, output); };
  for (const Buffer& buffer : entry.program().buffers) {
    if (buffer.role != Role::gradient && buffer.role != Role::input_gradient) continue;
    if (buffer.reached_by.empty() || std::ranges::any_of(buffer.reached_by, used)) continue;
    (buffer.role == Role::gradient ? gradients.parameters : gradients.inputs)[buffer.name].reset();
  }
}

}  // namespace koila
