#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "runtime/execute/execution.h"
#include "runtime/memory/budget_state.h"
#include "runtime/support/fail.h"

namespace koila {

class Engine;

/// A forward call that waits for its backward. It keeps its execution for as long as the budget
/// can spare the memory, and enough to run it again for good.
class SavedForward final : public Evictable {
 public:
  /// Autograd holds the inputs, and frees them when it frees the graph.
  SavedForward(std::shared_ptr<Engine> engine, Request request)
      : engine_(std::move(engine)), request_(std::move(request)) {
    request_.inputs.clear();
  }

  [[nodiscard]] Request& request() { return request_; }

  void keep(std::unique_ptr<Execution> execution) {
    const std::scoped_lock lock(mutex_);
    execution_ = std::move(execution);
  }
  /// Null if it has been evicted or taken.
  std::unique_ptr<Execution> take() {
    const std::scoped_lock lock(mutex_);
    return std::move(execution_);
  }
  void evict() override { take(); }

  /// `kind` and `name` must outlive this.
  void watch(const char* kind, const std::string& name, const at::Tensor& tensor) {
    const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
    if (!tensor.is_inference()) {
      watched_.push_back({kind, &name, counter, counter.current_version()});
    }
  }

  void check_unchanged() const {
    for (const Watched& one : watched_) {
      if (one.counter.current_version() != one.version) {
        fail("the ", one.kind, " '", *one.name,
             "' was changed in place between forward() and backward(), so the gradients would be "
             "wrong. Change it after backward(), or call forward() again");
      }
    }
  }

 private:
  struct Watched {
    const char* kind;
    const std::string* name;
    c10::VariableVersion counter;
    std::uint32_t version;
  };

  std::shared_ptr<Engine> engine_;  // all the rest points into it
  Request request_;
  std::vector<Watched> watched_;
  std::mutex mutex_;
  std::unique_ptr<Execution> execution_;
};

}  // namespace koila
