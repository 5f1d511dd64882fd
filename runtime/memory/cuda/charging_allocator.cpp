#include "runtime/memory/cuda/charging_allocator.h"

#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/ScopeExit.h>

#include <bit>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "runtime/plan/machine.h"
#include "runtime/support/bytes_text.h"
#include "runtime/support/fail.h"

namespace koila::cuda {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

thread_local Charging* current = nullptr;

}  // namespace

class ChargingAllocator final : public c10::Allocator {
 public:
  static ChargingAllocator& instance() {
    static auto* const kInstance = new ChargingAllocator();  // static tensors may be freed after it
    return *kInstance;
  }

  c10::DataPtr allocate(std::size_t size) override {
    if (current == nullptr || size == 0) return caching::get()->allocate(size);
    Charging::check();
    if (std::cmp_greater(size, current->account_->ledger().limit())) throw OutOfMemory();
    Charge charge(current->account_, charged_bytes(static_cast<std::int64_t>(size), /*cuda=*/true));
    // Or the trace would charge it again.
    const auto resume =
        c10::make_scope_exit([paused = std::exchange(current, nullptr)] { current = paused; });
    c10::DataPtr block = caching::get()->allocate(size);
    keep(block.get(), std::move(charge));
    return block;
  }

  void copy_data(void* to, const void* from, std::size_t count) const override {
    caching::get()->copy_data(to, from, count);
  }

  void drop(const void* data) {
    const std::scoped_lock lock(mutex_);
    charges_.erase(data);
  }

 private:
  ChargingAllocator() {
    if (caching::name() != "native") {
      fail("Koila cannot count what the GPU allocator '", caching::name(),
           "' hands out. Use PyTorch's own: take `backend` out of PYTORCH_ALLOC_CONF");
    }
    // The entry's type moved to another namespace in torch 2.11.
    caching::attachAllocatorTraceTracker([this](const auto& entry) {
      const auto* data = std::bit_cast<const void*>(entry.addr_);
      if (entry.action_ == entry.FREE_REQUESTED) {
        drop(data);
      } else if (entry.action_ == entry.ALLOC && current && entry.device_ == current->device_) {
        charge_aten(data, charged_bytes(static_cast<std::int64_t>(entry.size_), /*cuda=*/true));
      }
    });
  }

  void charge_aten(const void* data, std::int64_t bytes) {
    try {
      keep(data, Charge(current->account_, bytes, kCublasBytes));
    } catch (const OutOfMemory&) {
      // To time its algorithms, cuDNN takes all that it can for each new shape, so for smaller
      // chunks too. A host that asks for that would never get a result.
      if (!at::globalContext().benchmarkCuDNN()) current->refused_bytes_ = bytes;
    }
  }

  void keep(const void* data, Charge charge) {
    const std::scoped_lock lock(mutex_);
    charges_.insert_or_assign(data, std::move(charge));
  }

  std::mutex mutex_;
  std::unordered_map<const void*, Charge> charges_;
};

Charging::Charging(std::shared_ptr<Account> account, c10::DeviceIndex device)
    : account_(std::move(account)), device_(device) {
  current = this;
}

Charging::~Charging() { current = nullptr; }

void Charging::check() {
  if (current == nullptr || current->refused_bytes_ == 0) return;
  C10_THROW_ERROR(OutOfMemoryError,
                  concat("the budget had no room for the ", format_bytes(current->refused_bytes_),
                         " that ATen took"));
}

c10::Allocator& charging_allocator() { return ChargingAllocator::instance(); }

void stop_charging(const void* data) { ChargingAllocator::instance().drop(data); }

}  // namespace koila::cuda
