#include "tests/runtime/kernels/harness.h"

#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "runtime/memory/budget_state.h"
#include "runtime/plan/machine.h"
#include "tests/support/test_device.h"

namespace koila::testing {
namespace {

at::Device device() { return {test_device()}; }

/// Copies whole storages, so that strides and aliasing are the same on the device.
class Mirror {
 public:
  c10::IValue operator()(const c10::IValue& value) {
    if (value.isTensorList()) {
      std::vector<Tensor> tensors = value.toTensorVector();
      std::ranges::transform(tensors, tensors.begin(), [&](auto& one) { return mirrored(one); });
      return tensors;
    }
    return value.isTensor() && value.toTensor().defined() ? mirrored(value.toTensor()) : value;
  }

  void copy_back() const {
    for (const auto& [storage, copies] : storages_) {
      copies.first.copy_(copies.second);
    }
  }

 private:
  Tensor mirrored(const Tensor& tensor) {
    auto& [host, copy] = storages_[tensor.storage().unsafeGetStorageImpl()];
    if (!host.defined()) {
      host = at::empty({0}, at::kByte).set_(tensor.storage());
      copy = host.to(device());
    }
    return at::empty({0}, tensor.options().device(device()))
        .set_(copy.storage(), tensor.storage_offset(), tensor.sizes(), tensor.strides());
  }

  std::map<void*, std::pair<Tensor, Tensor>> storages_;
};

}  // namespace

bool runs_gpu_forms() { return gpu_is_emulated || device().is_cuda(); }

std::int64_t run(const std::string& name, std::vector<c10::IValue> arguments) {
  Mirror mirror;
  std::ranges::transform(arguments, arguments.begin(), std::ref(mirror));
  BudgetState budget("1GiB", device().str());
  {
    const auto scope = budget.pool().enter(budget.open_account());
    c10::Dispatcher::singleton()
        .findSchemaOrThrow(("koila::" + name).c_str(), "")
        .callBoxed(arguments);
    budget.pool().synchronize();
  }
  mirror.copy_back();
  return budget.ledger().peak();
}

std::string error_of(const std::string& name, std::vector<c10::IValue> arguments) {
  try {
    run(name, std::move(arguments));
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

std::int64_t bytes_of(const Size& bound) {
  Machine machine = this_machine(device().is_cuda());
  machine.threads = at::get_num_threads();
  Bindings bindings;
  koila::bind(bindings, machine);
  return bound.evaluate(bindings);
}

Shape shape_of(const Tensor& tensor) { return {tensor.sizes().begin(), tensor.sizes().end()}; }

bool close(const Tensor& actual, const Tensor& expected) {
  if (actual.sizes() != expected.sizes()) {
    return false;
  }
  if (!actual.is_floating_point() || actual.numel() == 0) {
    return actual.equal(expected.to(actual.scalar_type()));
  }
  const std::map<at::ScalarType, double> precision{
      {at::kDouble, 1e-12}, {at::kFloat, 1e-5}, {at::kHalf, 2e-3}, {at::kBFloat16, 2e-2}};
  const Tensor wanted = expected.to(at::kDouble);
  const auto scale = wanted.nan_to_num(0, 0, 0).abs().max().item<double>();
  return actual.to(at::kDouble)
      .allclose(wanted, 0, scale * precision.at(actual.scalar_type()), true);
}

Dice::Dice() : threads_(at::get_num_threads()) { at::manual_seed(7); }
Dice::~Dice() { at::set_num_threads(threads_); }

std::int64_t Dice::between(std::int64_t low, std::int64_t high) {
  return low + static_cast<std::int64_t>(engine_() % (high - low + 1));
}

void Dice::vary_threads() { at::set_num_threads(static_cast<int>(pick({1, 2, 3, 7}))); }

Tensor Dice::scrambled(const Tensor& tensor) {
  Ints order(tensor.dim());
  std::iota(order.rbegin(), order.rend(), 0);
  if (flip()) {
    std::ranges::shuffle(order, engine_);
  }
  Ints strides(tensor.dim());
  std::int64_t stride = between(0, 7) == 0 ? 2 : 1;
  for (const std::int64_t dim : order) {
    strides[dim] = stride;
    stride *= tensor.size(dim) + (between(0, 3) == 0 ? 3 : 0);
  }
  return at::empty_strided(tensor.sizes(), strides, tensor.options()).copy_(tensor);
}

Tensor normal(at::IntArrayRef sizes, at::ScalarType type) { return at::randn(sizes).to(type); }

Tensor channels_last(const Tensor& tensor) {
  return tensor.movedim(1, -1).contiguous().movedim(-1, 1);
}

}  // namespace koila::testing
