#pragma once

#include <c10/core/Device.h>

#include <exception>
#include <memory>

#include "runtime/plan/plan.h"

namespace koila {

class Frame;

/// A call with its dispatcher handle and its constant arguments. Any thread may run it.
class BoundCall {
 public:
  /// Throws Error unless the operator is a koila:: kernel or a pure ATen function of tensors, the
  /// arguments fit its schema, and nothing that a step was given is written to.
  BoundCall(const Program& program, const Schedule& schedule, const Call& call, c10::Device device);

  /// A kernel's error becomes an Error with the call's source. Running out of memory passes.
  void run(Frame& frame) const;
  /// Whether the schema lets the kernel write to an argument that is this view.
  [[nodiscard]] bool writes(const View& view) const;

 private:
  struct Resolved;
  std::shared_ptr<const Resolved> resolved_;
};

/// In any of the ways that Koila, LibTorch and CUDA's libraries say so.
bool is_out_of_memory(const std::exception& error);

}  // namespace koila
