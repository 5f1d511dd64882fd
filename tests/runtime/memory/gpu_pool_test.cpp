// A budget's memory on a GPU. Nothing else may be starting on that GPU.

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/AllocatorConfig.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <doctest/doctest.h>

#include <cstdint>
#include <future>
#include <string>
#include <vector>

#include "runtime/memory/budget_state.h"
#include "runtime/memory/gpu_allocator.h"
#include "tests/support/bytes.h"
#include "tests/support/test_device.h"

namespace koila {
namespace {

using c10::CachingAllocator::getAllocatorSettings;
using c10::CachingAllocator::setAllocatorSettings;

/// Owns the allocator, from these settings, until the result goes.
auto own_from(const std::string& settings) {
  const std::string earlier = getAllocatorSettings();
  setAllocatorSettings(settings);
  own_gpu_allocator();
  return c10::make_scope_exit([earlier] {
    own_gpu_allocator(false);
    setAllocatorSettings("expandable_segments:False");
    setAllocatorSettings(earlier);
  });
}

TEST_CASE("a program turns on expandable segments, and keeps the user's settings") {
  using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;
  {
    const auto owned = own_from("max_split_size_mb:64");
    CHECK(Config::use_expandable_segments());
    CHECK(Config::max_split_size() == 64 * kMiB);
  }
  const auto owned = own_from("expandable_segments:False");
  CHECK_FALSE(Config::use_expandable_segments());
}

c10::CachingDeviceAllocator::DeviceStats statistics() {
  return c10::getDeviceAllocator(c10::kCUDA)->getDeviceStats(0);
}

struct OnGpu {
  BudgetState budget{"128MiB", test_device()};
  Pool& pool = budget.pool();
  std::shared_ptr<Account> account = budget.open_account();

  OnGpu() {
    static_cast<void>(pool.enter(account));  // for cuBLAS's workspaces
    pool.trim();
  }

  /// As a plan's buffer is made.
  [[nodiscard]] at::Tensor buffer(std::int64_t bytes) const {
    return at::detail::empty_generic({bytes}, &pool.allocator(),
                                     c10::DispatchKeySet(c10::DispatchKey::CUDA), at::kByte, {});
  }
  /// As ATen makes a result or a workspace.
  [[nodiscard]] at::Tensor atens(std::int64_t bytes) const {
    return at::empty({bytes}, at::TensorOptions(at::kByte).device(pool.device()));
  }
};

TEST_SUITE("on a GPU" * doctest::skip(test_device() == "cpu")) {
  TEST_CASE_FIXTURE(OnGpu,
                    "a scope's blocks are LibTorch's, and are charged until they are freed") {
    const std::int64_t before = statistics().requested_bytes[0].current;
    std::vector<at::Tensor> kept{atens(kMiB)};
    {
      const auto scope = pool.enter(account);
      kept.push_back(buffer(2 * kMiB));
      kept.push_back(atens(4 * kMiB));
      kept.push_back(std::async([&] { return atens(8 * kMiB); }).get());
    }
    CHECK(statistics().requested_bytes[0].current - before == (1 + 2 + 4 + 8) * kMiB);
    CHECK(account->held() == (2 + 4) * kMiB);
    pool.hand_over(kept[1].data_ptr());
    CHECK(account->held() == 4 * kMiB);
    std::async([&] { kept.clear(); }).get();
    CHECK(account->held() == 0);
  }

  TEST_CASE_FIXTURE(OnGpu, "a buffer that does not fit is never taken") {
    const auto scope = pool.enter(account);
    const at::Tensor first = buffer(30 * kMiB);
    const std::int64_t before = statistics().allocation[0].allocated;
    CHECK_THROWS_AS(static_cast<void>(buffer(99 * kMiB)), OutOfMemory);
    CHECK(statistics().allocation[0].allocated == before);
  }

  TEST_CASE_FIXTURE(OnGpu, "ATen may not take the room of cuBLAS's workspaces") {
    const auto scope = pool.enter(account);
    static_cast<void>(atens((128 - 33) * kMiB));
    pool.synchronize();
    static_cast<void>(atens((128 - 32) * kMiB));
    CHECK_THROWS_AS(static_cast<void>(buffer(1)), c10::OutOfMemoryError);
    CHECK_THROWS_WITH_AS(pool.synchronize(), doctest::Contains("96"), c10::OutOfMemoryError);
  }

  TEST_CASE_FIXTURE(OnGpu,
                    "a program's allocator is capped during a call, and a library's is not") {
    const auto owned = own_from("expandable_segments:False");
    const at::Tensor earlier_result = atens(60 * kMiB);
    {
      const auto scope = pool.enter(account);
      const std::int64_t before = statistics().reserved_bytes[0].current;
      // Each leaves a hole that the next does not fit, 180 MiB in all.
      for (const std::int64_t size : {50, 60, 70}) {
        static_cast<void>(buffer(size * kMiB));
        CHECK(statistics().reserved_bytes[0].current - before <= 128 * kMiB);
      }
      CHECK_THROWS_AS(static_cast<void>(atens(130 * kMiB)), c10::OutOfMemoryError);
    }
    CHECK_NOTHROW(static_cast<void>(atens(130 * kMiB)));
    own_gpu_allocator(false);
    const auto scope = pool.enter(account);
    CHECK_NOTHROW(static_cast<void>(atens(140 * kMiB)));
  }

  TEST_CASE_FIXTURE(OnGpu, "record_stream keeps a result for the stream that reads it") {
    const c10::Stream other =
        c10::impl::VirtualGuardImpl(c10::kCUDA).getStreamFromGlobalPool(pool.device());
    const auto scope = pool.enter(account);
    at::Tensor result = buffer(32 * kMiB);
    const void* const address = result.data_ptr();
    result.record_stream(other);
    result.reset();
    CHECK(statistics().active_bytes[0].current - statistics().allocated_bytes[0].current ==
          32 * kMiB);
    other.synchronize();
    CHECK(buffer(32 * kMiB).data_ptr() == address);
  }

  TEST_CASE_FIXTURE(OnGpu,
                    "free memory is read after the libraries start, and includes the cache") {
    const auto by_the_driver = [] {
      return static_cast<std::int64_t>(c10::getDeviceAllocator(c10::kCUDA)->getMemoryInfo(0).first);
    };
    static_cast<void>(atens(100 * kMiB));
    // A new stream needs a new workspace for cuBLAS.
    const c10::StreamGuard guard(c10::impl::VirtualGuardImpl(c10::kCUDA)
                                     .getStreamFromGlobalPool(pool.device(), /*high=*/true));
    const std::int64_t free = pool.free_memory().bytes;
    CHECK(statistics().reserved_bytes[0].current - statistics().allocated_bytes[0].current <
          100 * kMiB);
    static_cast<void>(pool.enter(account));
    CHECK(by_the_driver() == free);
  }
}

}  // namespace
}  // namespace koila
