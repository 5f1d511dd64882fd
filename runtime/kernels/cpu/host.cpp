#include "runtime/kernels/cpu/host.h"

#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/addmm_cpu_dispatch.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "runtime/kernels/cpu/vectorised.h"
#include "runtime/plan/machine.h"

namespace koila::cpu {
namespace {

/// Waking a thread takes about as long as this many operations.
constexpr std::int64_t kGrain = 32768;

at::Tensor tensor_of(const Array& array) {
  return at::from_blob(array.data, array.sizes, array.strides,
                       array.dtype == DType::f64 ? at::kDouble : at::kFloat);
}

}  // namespace

InstructionSet instruction_set() {
  // LibTorch's choice honours the variable ATEN_CPU_CAPABILITY.
  static const InstructionSet kChosen = [] {
    const std::string name = at::get_cpu_capability();
    if (name == "AVX512") {
      return InstructionSet::avx512;
    }
    return name == "AVX2" ? InstructionSet::avx2 : InstructionSet::baseline;
  }();
  return kChosen;
}

int thread_count() { return at::in_parallel_region() ? 1 : at::get_num_threads(); }

int threads_for(std::int64_t operations) {
  return operations < 2 * kGrain
             ? 1
             : static_cast<int>(std::min<std::int64_t>(operations / kGrain, thread_count()));
}

void share_out(std::int64_t count, int shares,
               c10::function_ref<void(int, std::int64_t, std::int64_t)> work) {
  if (shares == 1) {
    work(0, 0, count);  // outside parallel_for, so that `work` may use the threads itself
    return;
  }
  const auto start_of = [&](std::int64_t share) {
    return (share * (count / shares)) + std::min(share, count % shares);
  };
  at::parallel_for(0, shares, 1, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t share = first; share < last; ++share) {
      if (start_of(share) < start_of(share + 1)) {
        work(static_cast<int>(share), start_of(share), start_of(share + 1));
      }
    }
  });
}

void take_tasks(std::int64_t count, int threads, c10::function_ref<void(int, std::int64_t)> work) {
  struct alignas(64) Counter {
    std::atomic<std::int64_t> taken{0};
  };
  std::vector<Counter> counters(threads);
  share_out(threads, threads, [&](int thread, std::int64_t /*begin*/, std::int64_t /*end*/) {
    for (int turn = 0; turn < threads; ++turn) {
      const int owner = (thread + turn) % threads;
      const std::int64_t first = count * owner / threads;
      const std::int64_t length = (count * (owner + 1) / threads) - first;
      std::atomic<std::int64_t>& taken = counters[owner].taken;
      while (taken.load(std::memory_order_relaxed) < length) {
        if (const std::int64_t next = taken++; next < length) work(thread, first + next);
      }
    }
  });
}

std::int64_t allowance(const Size& bound) {
  Bindings bindings;
  koila::bind(bindings, Machine{.threads = thread_count()});
  return bound.evaluate(bindings);
}

Scratch allocate(std::int64_t bytes) {
  if (bytes == 0) {
    return nullptr;
  }
  const auto block = std::make_shared<c10::DataPtr>(c10::GetCPUAllocator()->allocate(bytes));
  return {block, block->get()};
}

void aten_multiply(const Array& out, const Array& a, const Array& b, bool accumulate) {
  at::Tensor result = tensor_of(out);
  // Straight to the CPU's kernel, which no autocast mode of the caller's can change.
  at::cpu::addmm_(result, tensor_of(a), tensor_of(b), accumulate ? 1 : 0, 1);
}

}  // namespace koila::cpu
