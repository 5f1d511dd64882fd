#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "koila/types.h"
#include "runtime/execute/entry.h"
#include "runtime/execute/frame.h"
#include "runtime/execute/weights.h"

namespace koila {

/// All that decides a call's result, besides the weights.
struct Request {
  Entry* entry = nullptr;
  ScheduleCache::Key key;
  NamedTensors inputs;
  RandomState random;
  NamedTensors earlier_state;  // in place of the runner's, when a forward call is run again
  NamedTensors lent_weights;   // spilled ones, for an engine that holds none
  Folders folders;
  double loss_scale = 1;  // the gradient that a plan in float16 starts its backward part from
  std::set<std::string> prepaid;  // inputs on the device that another budget counts
  std::function<void()> poll;     // it is called between kernels, and may throw
  Exchange exchange;
  NamedTensors carried;  // from the program's parts, on whose accounts they are
};

struct StepGradients {
  NamedTensors parameters;  // in the parameters' own types
  NamedTensors inputs;
};

/// One try at a request. It changes nothing outside itself, so dropping it undoes it.
class Execution {
 public:
  Execution(const Request& request, const Choice& choice, Pool& pool,
            std::shared_ptr<Account> account);

  [[nodiscard]] const std::shared_ptr<Account>& account() const { return account_; }
  [[nodiscard]] const Choice& choice() const { return choice_; }
  [[nodiscard]] std::int64_t chunks() const { return chunks_; }
  /// For the backward entry, in the same schedule.
  void rechunk(const Choice& choice) { choice_ = choice; }

  void run_forward(const Request& request, const Weights& weights, Profile* profile);
  /// An output that has no gradient here gets zeros.
  void run_backward(const NamedTensors& output_gradients, Profile* profile);
  [[nodiscard]] bool backward_uses(BufferId id) const { return executable_->backward_uses(id); }

  /// The buffers of one role, by name.
  [[nodiscard]] NamedTensors tensors(Role role) const;
  /// Multiplied by `scale`, if that is defined. Call it once.
  StepGradients take_gradients(const Weights& weights, const at::Tensor& scale);
  /// The loss and the outputs, which the budget then stops counting.
  StepResult hand_over_results();
  /// Makes the rest of the run read `tensor` in the buffer's place.
  void replace(BufferId id, const at::Tensor& tensor) { frame_.alias(id, tensor); }

 private:
  void give(BufferId id, const at::Tensor& tensor, bool prepaid = false);
  void run(void (Executable::*part)(RunState&) const, Profile* profile);

  Entry* entry_;
  const Executable* executable_;
  Choice choice_;
  Folders folders_;
  std::function<void()> poll_;
  Exchange exchange_;
  Pool* pool_;
  std::shared_ptr<Account> account_;
  std::vector<Charge> aliased_;  // for the caller's tensors that are read where they are
  Frame frame_;
  std::int64_t chunks_ = 0;
};

/// Its memory holds its elements, in order, so it can be read where it is.
bool is_plain(const at::Tensor& tensor);

void hand_over(Pool& pool, const NamedTensors& tensors);

/// Rounds float32 sums to 16 bits in their own memory, so a step at the floor has room to end.
at::Tensor narrowed(const at::Tensor& sums, at::ScalarType type);

}  // namespace koila
