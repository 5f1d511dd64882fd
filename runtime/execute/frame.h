#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <utility>
#include <vector>

#include "runtime/memory/pool.h"
#include "runtime/plan/plan.h"

namespace koila {

/// The memory of one run of a schedule: a storage for each buffer that is live, and the values of
/// the symbols. It holds no tensor, so autograd's graph can own it without a cycle.
class Frame {
 public:
  Frame(const Program& program, const Schedule& schedule, Bindings bindings, Pool& pool);

  [[nodiscard]] Bindings& bindings() { return bindings_; }
  [[nodiscard]] const Bindings& bindings() const { return bindings_; }

  [[nodiscard]] const Buffer& buffer(BufferId id) const;
  [[nodiscard]] std::int64_t bytes(BufferId id) const;

  void allocate(BufferId id);
  void release(BufferId id) { slot(id) = {}; }
  /// Shares the memory of a contiguous tensor that has the buffer's type.
  void alias(BufferId id, const at::Tensor& tensor, bool spilled = false);
  /// Makes what a call returned the contents of `view`, without a copy where it can.
  void adopt(const View& view, const at::Tensor& result);

  /// Gives a buffer host memory that calls see only where it is staged.
  void spill(BufferId id, c10::Storage storage);
  [[nodiscard]] bool is_spilled(BufferId id) const { return slot(id).spilled; }
  [[nodiscard]] const c10::Storage& storage(BufferId id) const { return slot(id).storage; }
  /// Until unstage(), a view is what lies `place` bytes into `block`.
  void stage(const View& view, const c10::Storage& block, std::int64_t place,
             c10::IntArrayRef strides);
  void unstage() { staged_.clear(); }

  /// Throws Error if the view reaches outside its buffer.
  [[nodiscard]] at::Tensor tensor(const View& view) const;
  /// A whole buffer, in its own shape.
  [[nodiscard]] at::Tensor tensor(BufferId id) const;

 private:
  struct Slot {
    c10::Storage storage;
    caffe2::TypeMeta type;
    std::int64_t offset = 0;
    std::int64_t elements = 0;
    bool spilled = false;
  };

  Slot& slot(BufferId id) { return slots_.at(static_cast<std::size_t>(id)); }
  [[nodiscard]] const Slot& slot(BufferId id) const {
    return slots_.at(static_cast<std::size_t>(id));
  }
  [[nodiscard]] std::int64_t elements_of(const Buffer& buffer) const;
  [[nodiscard]] at::Tensor strided(BufferId id, std::int64_t offset, c10::IntArrayRef sizes,
                                   c10::IntArrayRef strides) const;

  const Program* program_;
  const Schedule* schedule_;
  Bindings bindings_;
  Pool* pool_;
  c10::DispatchKey key_;
  std::vector<Slot> slots_;
  std::vector<std::pair<const View*, at::Tensor>> staged_;
};

}  // namespace koila
