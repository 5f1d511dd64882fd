#include "runtime/collectives/collectives.h"

#include <torch/library.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/support/fail.h"

namespace koila {
namespace {

using at::Tensor;

thread_local Group* current_group = nullptr;
thread_local HeldTransfers* current_hold = nullptr;

Group& group() {
  if (current_group == nullptr) fail("the plan was not compiled for several ranks");
  return *current_group;
}

void check_contiguous(at::TensorList tensors) {
  if (!std::ranges::all_of(tensors, [](const Tensor& one) { return one.is_contiguous(); })) {
    fail("only contiguous tensors can go to another rank");
  }
}

void all_reduce(const Tensor& total, const Tensor& part) {
  check_contiguous(total);
  total.copy_(part);
  group().meet("a sum", total.numel());
  group().sum(total);
}

/// For integers, the least or the most that the type holds.
at::Scalar filling(at::ScalarType type, double fill) {
  if (at::isFloatingType(type)) return fill;
  if (type == at::kBool) return !(fill < 0);
  if (type == at::kByte) return fill < 0 ? 0 : UINT8_MAX;
  const std::int64_t most = INT64_MAX >> (64 - (8 * c10::elementSize(type)));
  return fill < 0 ? -most - 1 : most;
}

void all_gather(const Tensor& whole, const Tensor& part, double fill) {
  check_contiguous({whole, part});
  if (whole.dim() == 0 || part.dim() == 0 || whole.sizes().slice(1) != part.sizes().slice(1) ||
      whole.dtype() != part.dtype()) {
    fail("a part of shape ", part.sizes(), " does not belong to a whole of ", whole.sizes());
  }
  const std::vector<std::int64_t> rows = group().meet("a gathering", whole.numel(), part.size(0));
  std::vector<Message> messages;
  std::int64_t start = 0;
  for (int rank = 0; rank < std::ssize(rows); start += rows[rank++]) {
    messages.push_back({whole.narrow(0, start, rows[rank]), rank});
  }
  messages[group().rank()].tensor.copy_(part);
  group().broadcast(messages);
  if (start < whole.size(0)) {
    whole.narrow(0, start, whole.size(0) - start).fill_(filling(whole.scalar_type(), fill));
  }
}

/// The tensors have one type, and fit the bucket together.
void sum_together(const std::vector<Tensor>& tensors, const Tensor& bucket) {
  if (tensors.size() < 2) {
    for (const Tensor& lone : tensors) group().sum(lone);
    return;
  }
  std::vector<std::int64_t> lengths(tensors.size());
  std::ranges::transform(tensors, lengths.begin(), [](const Tensor& one) { return one.numel(); });
  const std::int64_t elements = std::reduce(lengths.begin(), lengths.end());
  const Tensor packed =
      bucket.narrow(0, 0, elements * tensors[0].element_size()).view(tensors[0].scalar_type());
  const std::vector<Tensor> places = packed.split_with_sizes(lengths);
  for (std::size_t i = 0; i < tensors.size(); ++i) places[i].copy_(tensors[i]);
  group().sum(packed);
  for (std::size_t i = 0; i < tensors.size(); ++i) tensors[i].copy_(places[i]);
}

void all_reduce_buckets(at::TensorList totals, const Tensor& bucket) {
  check_contiguous(totals);
  if (bucket.dim() != 1 || bucket.scalar_type() != at::kByte) fail("a bucket is a list of bytes");
  std::vector<std::vector<Tensor>> loads;
  std::size_t used = 0;
  std::int64_t elements = 0;
  std::vector<Tensor> large;
  for (const Tensor& total : totals) {
    elements += total.numel();
    if (2 * total.nbytes() > bucket.nbytes()) {
      large.push_back(total);
      continue;
    }
    if (loads.empty() || used + total.nbytes() > bucket.nbytes() ||
        loads.back()[0].dtype() != total.dtype()) {
      loads.emplace_back();
      used = 0;
    }
    loads.back().push_back(total.view(-1));
    used += total.nbytes();
  }
  group().meet("the sum of the gradients", elements + bucket.numel());
  for (const Tensor& total : large) group().sum(total);
  for (const std::vector<Tensor>& load : loads) sum_together(load, bucket);
}

void send_now(std::vector<Message> messages) {
  // One order on all ranks, since NCCL finishes a pair's transfers one after another.
  std::ranges::stable_sort(messages, {}, [](const Message& p) { return std::pair(p.from, p.to); });
  std::int64_t balance = 0;
  for (const Message& message : messages) {
    const auto bytes = static_cast<std::int64_t>(message.tensor.nbytes());
    balance += message.from == group().rank() ? bytes : -bytes;
  }
  const std::vector<std::int64_t> balances = group().meet("a transfer", 0, balance);
  if (std::reduce(balances.begin(), balances.end()) != 0) {
    fail("the stages do not agree on what passes between them");
  }
  group().exchange(messages);
}

void transfer(at::TensorList received, at::IntArrayRef from, at::TensorList sent,
              at::IntArrayRef to) {
  check_contiguous(received);
  check_contiguous(sent);
  if (received.size() != from.size() || sent.size() != to.size()) fail("a tensor has no rank");
  const int own = group().rank();
  const auto other = [&](std::int64_t rank) {
    if (rank < 0 || rank >= group().size() || rank == own) fail("there is no other rank ", rank);
    return static_cast<int>(rank);
  };
  std::vector<Message> messages;
  messages.reserve(from.size() + to.size());
  for (std::size_t i = 0; i < from.size(); ++i)
    messages.push_back({received[i], other(from[i]), own});
  for (std::size_t i = 0; i < to.size(); ++i) messages.push_back({sent[i], own, other(to[i])});
  if (current_hold != nullptr) {
    current_hold->add(messages);
  } else {
    send_now(std::move(messages));
  }
}

}  // namespace

GroupScope::GroupScope(Group& group) { current_group = &group; }
GroupScope::~GroupScope() { current_group = nullptr; }

HeldTransfers::HeldTransfers() { current_hold = this; }
HeldTransfers::~HeldTransfers() { current_hold = nullptr; }

void HeldTransfers::add(const std::vector<Message>& messages) {
  messages_.insert(messages_.end(), messages.begin(), messages.end());
}

void HeldTransfers::send() { send_now(std::exchange(messages_, {})); }

TORCH_LIBRARY_FRAGMENT(koila, library) {
  const auto define = [&](const char* schema, auto function) {
    library.def(schema, torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd, function));
  };
  define("all_reduce(Tensor(a!) total, Tensor part) -> ()", all_reduce);
  define("all_gather(Tensor(a!) whole, Tensor part, float fill) -> ()", all_gather);
  define("all_reduce_buckets(Tensor(a!)[] totals, Tensor(b!) bucket) -> ()", all_reduce_buckets);
  define("transfer(Tensor(a!)[] received, int[] sources, Tensor[] sent, int[] targets) -> ()",
         transfer);
}

}  // namespace koila
