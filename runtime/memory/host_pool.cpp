#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>

#include "runtime/kernels/cpu/host.h"
#include "runtime/memory/arena.h"
#include "runtime/memory/file_allocations.h"
#include "runtime/memory/pool.h"
#include "runtime/plan/machine.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace koila {
namespace {

constexpr std::size_t kAlignment = 64;
/// Smaller blocks come from malloc, so that a loss which the caller keeps cannot split a hole.
constexpr std::size_t kLeastArenaBlock = std::size_t{16} << 10U;

/// An arena whose idle pages stay within what the budget has to spare.
class Heap {
 public:
  void* allocate(std::size_t bytes, const Ledger& ledger) {
    if (bytes < kLeastArenaBlock) {
      return ::operator new(bytes, std::align_val_t{kAlignment});
    }
    const std::scoped_lock lock(mutex_);
    if (!arena_) {
      arena_.emplace(static_cast<std::size_t>(ledger.limit()));
    }
    std::byte* block = arena_->allocate(bytes);
    if (block == nullptr) {
      throw OutOfMemory();
    }
    arena_->limit_idle(spare_bytes(ledger));
    return block;
  }

  void free(void* block, std::size_t bytes, const Ledger& ledger) {
    if (bytes < kLeastArenaBlock) {
      ::operator delete(block, std::align_val_t{kAlignment});
      return;
    }
    const std::scoped_lock lock(mutex_);
    if (arena_) {
      arena_->free(static_cast<std::byte*>(block), bytes);
      arena_->limit_idle(closed_ ? 0 : spare_bytes(ledger));
    }
  }

  /// Once it is closed, only results are left in it, and nothing will reuse their pages.
  void trim(bool close) {
    const std::scoped_lock lock(mutex_);
    closed_ = closed_ || close;
    if (arena_) {
      arena_->trim();
    }
  }

 private:
  static std::size_t spare_bytes(const Ledger& ledger) {
    return static_cast<std::size_t>(ledger.limit() - ledger.held());
  }

  std::mutex mutex_;
  std::optional<Arena> arena_;
  bool closed_ = false;
};

struct Target {
  std::shared_ptr<Heap> heap;
  std::shared_ptr<Account> account;
};

/// Where this thread's allocations go. Null outside a scope.
const Target*& current_target() {
  thread_local const Target* target = nullptr;
  return target;
}

/// LibTorch has one CPU allocator, and oneDNN frees through whichever is current. So this one is
/// installed once, for good. Outside a scope it passes everything to the one that it replaced.
class Router final : public c10::Allocator {
 public:
  static Router& instance() {
    // Never destroyed, since a static tensor may be freed after any other static.
    static Router& router = *new Router();
    return router;
  }

  c10::DataPtr allocate(std::size_t size) override {
    const Target* target = current_target();
    if (target == nullptr || size == 0) {
      void* data = allocate_in_file(size);
      if (data == nullptr) return host_->allocate(size);
      return {data, data, &deallocate, c10::Device(c10::kCPU)};
    }
    if (std::cmp_greater(size, target->account->ledger().limit())) {
      throw OutOfMemory();
    }
    const std::int64_t bytes = charged_bytes(static_cast<std::int64_t>(size), false);
    Block block{*target, Charge(target->account, bytes), static_cast<std::size_t>(bytes)};
    void* data = target->heap->allocate(block.bytes, target->account->ledger());
    const std::scoped_lock lock(mutex_);
    blocks_.emplace(data, std::move(block));
    return {data, data, &deallocate, c10::Device(c10::kCPU)};
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &deallocate; }

  void copy_data(void* to, const void* from, std::size_t count) const override {
    default_copy_data(to, from, count);
  }

  void hand_over(const void* data) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = blocks_.find(data); found != blocks_.end()) {
      found->second.charge = Charge();
    }
  }

 private:
  struct Block {
    Target owner;
    Charge charge;
    std::size_t bytes = 0;
  };

  Router() : host_(c10::GetCPUAllocator()) {
    // LibTorch ignores an allocator of lower priority than the current one.
    for (int priority = 0; priority <= UINT8_MAX && c10::GetCPUAllocator() != this; ++priority) {
      c10::SetCPUAllocator(this, static_cast<std::uint8_t>(priority));
    }
  }

  static void deallocate(void* data) {
    Router& router = instance();
    std::unique_lock lock(router.mutex_);
    auto node = router.blocks_.extract(data);
    lock.unlock();
    if (node.empty()) {
      if (!free_in_file(data)) router.host_->raw_deallocate(data);
      return;
    }
    Block& block = node.mapped();
    block.charge = Charge();
    block.owner.heap->free(data, block.bytes, block.owner.account->ledger());
  }

  c10::Allocator* host_;
  std::mutex mutex_;
  std::unordered_map<const void*, Block> blocks_;
};

class HostScope final : public Pool::Scope {
 public:
  explicit HostScope(Target target) : target_(std::move(target)) { current_target() = &target_; }
  HostScope(const HostScope&) = delete;
  HostScope& operator=(const HostScope&) = delete;
  ~HostScope() override { current_target() = nullptr; }

 private:
  Target target_;
};

/// The kernels' own threads copy. What overlaps with them is the system's reading and writing.
class HostCopyStreams final : public CopyStreams {
 public:
  [[nodiscard]] bool overlap() const override { return false; }
  void order(int /*first*/, int /*then*/) override {}
  void copy(int /*stream_index*/, const Transfer& transfer, std::byte* staged) override {
    const std::int64_t bytes = transfer.strided.bytes;
    const std::int64_t shares =
        std::clamp<std::int64_t>(bytes / HostBytes::kSlab, 1, cpu::thread_count());
    cpu::share_out(bytes, static_cast<int>(shares), [&](int /*share*/, auto first, auto last) {
      copy_part(transfer, first, {staged + first, staged + last});
    });
  }
};

class HostPool final : public Pool {
 public:
  HostPool() = default;
  HostPool(const HostPool&) = delete;
  HostPool& operator=(const HostPool&) = delete;
  ~HostPool() override { heap_->trim(true); }

  [[nodiscard]] c10::Device device() const override { return c10::kCPU; }
  [[nodiscard]] FreeMemory free_memory() const override { return free_host_memory(); }
  [[nodiscard]] c10::Allocator& allocator() const override { return *router_; }

  std::unique_ptr<Scope> enter(std::shared_ptr<Account> account) override {
    return std::make_unique<HostScope>(Target{heap_, std::move(account)});
  }
  void hand_over(const void* data) override { router_->hand_over(data); }
  void synchronize() override {}

  c10::DataPtr allocate_host(std::int64_t bytes) override {
    require_host_memory(bytes);
    return c10::GetDefaultCPUAllocator()->allocate(bytes);
  }
  std::unique_ptr<CopyStreams> open_copy_streams() override {
    return std::make_unique<HostCopyStreams>();
  }

  void trim() override {
    heap_->trim(false);
#ifdef __GLIBC__
    malloc_trim(0);
#endif
  }

 private:
  Router* router_ = &Router::instance();
  std::shared_ptr<Heap> heap_ = std::make_shared<Heap>();
};

}  // namespace

std::unique_ptr<Pool> make_host_pool() { return std::make_unique<HostPool>(); }

}  // namespace koila
