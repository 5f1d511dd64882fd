#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace koila {

/// A contiguous tensor that goes from one rank to another, or to all.
struct Message {
  at::Tensor tensor;
  int from = 0;
  int to = 0;
};

/// Moves tensors between ranks. A call returns when it no longer needs them, and throws if a rank
/// has died or does not come in time. It allocates nothing from a budget.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  /// In place. Every rank gets the same bits.
  virtual void sum(const at::Tensor& tensor) = 0;
  /// Each message goes to all ranks, which list the same ones.
  virtual void broadcast(const std::vector<Message>& messages) = 0;
  /// Two ranks list the messages between them in the same order.
  virtual void exchange(const std::vector<Message>& messages) = 0;
};

}  // namespace koila
