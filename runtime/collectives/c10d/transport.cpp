#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <exception>
#include <map>
#include <utility>

#include "runtime/collectives/c10d/backends.h"

namespace koila {
namespace {

using Tensors = std::vector<at::Tensor>;
using Works = std::vector<c10::intrusive_ptr<c10d::Work>>;

/// A backend's threads may hold a tensor after its work is done, and the budget needs the memory
/// back at once. So they get one that owns nothing.
Tensors borrow(const at::Tensor& tensor, at::ScalarType type) {
  const auto count = static_cast<std::int64_t>(tensor.nbytes() / c10::elementSize(type));
  return {at::from_blob(tensor.data_ptr(), {count}, tensor.options().dtype(type))};
}

/// Starts work for each message that holds something, and waits for all that has started even after
/// a failure, since it still writes to the messages.
template <class Start>
void deliver(const std::vector<Message>& messages, const Start& start) {
  Works works;
  std::exception_ptr failure;
  const auto guarded = [&](const auto& call) {
    try {
      call();
    } catch (const std::exception&) {
      if (!failure) failure = std::current_exception();
    }
  };
  guarded([&] {
    for (const Message& message : messages) {
      if (message.tensor.numel() == 0) continue;
      Tensors bytes = borrow(message.tensor, at::kByte);
      works.push_back(start(message, bytes));
    }
  });
  for (const auto& work : works) guarded([&] { work->wait(); });
  if (failure) std::rethrow_exception(failure);
}

class C10dTransport final : public Transport {
 public:
  explicit C10dTransport(c10::intrusive_ptr<c10d::ProcessGroup> group) : group_(std::move(group)) {
    const std::vector<c10::Device> devices = group_->getDeviceTypes();
    serves_cpu_ = devices.empty() || std::ranges::any_of(devices, &c10::Device::is_cpu);
  }

  [[nodiscard]] int rank() const override { return group_->getRank(); }
  [[nodiscard]] int size() const override { return group_->getSize(); }

  void sum(const at::Tensor& tensor) override {
    if (tensor.is_cpu() && !serves_cpu_) {  // a meeting, in a group that has only NCCL
      const at::Tensor moved = tensor.to(at::kCUDA);
      sum(moved);
      tensor.copy_(moved);
      return;
    }
    Tensors borrowed = borrow(tensor, tensor.scalar_type());
    group_->allreduce(borrowed)->wait();
  }

  void broadcast(const std::vector<Message>& messages) override {
    deliver(messages, [&](const Message& message, Tensors& bytes) {
      c10d::BroadcastOptions options;
      options.rootRank = message.from;
      return group_->broadcast(bytes, options);
    });
  }

  void exchange(const std::vector<Message>& messages) override {
    std::map<std::pair<int, int>, int> tags;
    deliver(messages, [&](const Message& message, Tensors& bytes) {
      const int tag = tags[{message.from, message.to}]++;
      return message.from == rank() ? group_->send(bytes, message.to, tag)
                                    : group_->recv(bytes, message.from, tag);
    });
  }

 private:
  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  bool serves_cpu_ = true;
};

}  // namespace

std::unique_ptr<Transport> transport_over(c10::intrusive_ptr<c10d::ProcessGroup> group) {
  return std::make_unique<C10dTransport>(std::move(group));
}

std::unique_ptr<Transport> connect(const Rendezvous& rendezvous) {
  return transport_over(open_process_group(rendezvous));
}

}  // namespace koila
